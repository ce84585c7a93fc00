// kernel_tests [ISA...]: tests the given instruction sets, or else every one that runs here.
// kernel_tests --list: names those that run here, and their matrix units.
// kernel_tests --threads: runs only the tests that are about threads.
#include <cstdio>
#include <functional>

#include "support.h"

using namespace headstart;
using namespace headstart::test;

int main(int count, char** arguments) {
  int failures = 0;
  auto run = [&](const std::string& name, const std::function<void()>& test) {
    try {
      generator.seed(1);
      test();
      std::printf("ok %s\n", name.c_str());
    } catch (const std::exception& error) {
      std::printf("FAILED %s: %s\n", name.c_str(), error.what());
      ++failures;
    }
  };
  const std::pair<Dtype, const char*> dtypes[] = {{Dtype::kInt8, "int8"},
                                                  {Dtype::kBf16, "bf16"},
                                                  {Dtype::kFp16, "fp16"},
                                                  {Dtype::kFp32, "fp32"}};
  const std::vector<std::string> chosen(arguments + 1, arguments + count);

  if (chosen == std::vector<std::string>{"--list"}) {
    for (const std::string& isa : supported_isas()) {
      std::puts(isa.c_str());
      if (const MatrixUnit* unit = matrix_unit_for(isa)) std::puts(unit->name);
    }
    return 0;
  }
  run("pool", test_pool);
  const bool only_threads = chosen == std::vector<std::string>{"--threads"};
  for (const std::string& isa : chosen.empty() || only_threads ? supported_isas() : chosen) {
    run(isa + " threads", [&] { test_threads(isa); });
    run(isa + " sampler", [&] { test_sampler(isa); });
    if (only_threads) {
      run(isa + " experts", [&] { test_experts({isa, Dtype::kInt8}); });
      continue;
    }
    if (const MatrixUnit* unit = matrix_unit_for(isa)) {
      run(unit->name, [&] { test_matrix_unit(isa, *unit); });
    }
    run(isa + " int4 linear", [&] { test_int4(isa); });
    run(isa + " int8 spans", [&] { test_spans(isa); });
    run(isa + " int4 lora", [&] { test_lora({isa, Dtype::kInt4}); });
    for (const auto& [dtype, name] : dtypes) {
      const Subject subject{isa, dtype};
      run(isa + " " + name + " rows", [&] { test_rows(subject); });
      run(isa + " " + name + " linear", [&] { test_linear(subject); });
      run(isa + " " + name + " attention", [&] { test_attention(subject); });
      if (dtype == Dtype::kFp32) run(isa + " recurrent", [&] { test_recurrent(subject); });
      if (dtype == Dtype::kInt8 || dtype == Dtype::kFp32) {
        run(isa + " " + name + " lora", [&] { test_lora(subject); });
        run(isa + " " + name + " experts", [&] { test_experts(subject); });
        run(isa + " " + name + " bidirectional", [&] { test_bidirectional(subject); });
      }
    }
  }
  return failures != 0;
}
