#include "dispatch.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace headstart {

// clang-format off
namespace avx512_vnni { extern const Kernels kKernels; }
namespace avx512bw { extern const Kernels kKernels; }
namespace avx_vnni { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace neon_dotprod { extern const Kernels kKernels; }
namespace portable { extern const Kernels kKernels; }
// clang-format on

namespace {

struct Candidate {
  const char* name;
  const Kernels* kernels;
  bool runs;
};

#if defined(__x86_64__)
std::vector<Candidate> vector_candidates() {
#ifdef HEADSTART_EMULATED
  const bool has_avx2 = true, has_avx_vnni = true, has_avx512 = true, has_avx512_vnni = true;
#else
  // These builtins also ask whether the operating system saves the wide registers.
  unsigned a = 0, b = 0, c = 0, d = 0;
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                        __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  const bool has_avx_vnni =
      has_avx2 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVXVNNI);
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_avx512_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
#endif
  return {{"avx512_vnni", &avx512_vnni::kKernels, has_avx512_vnni},
          {"avx512bw", &avx512bw::kKernels, has_avx512},
          {"avx_vnni", &avx_vnni::kKernels, has_avx_vnni},
          {"avx2", &avx2::kKernels, has_avx2}};
}
#elif defined(__aarch64__)
std::vector<Candidate> vector_candidates() {
#if defined(__linux__)
  const bool has_dotprod = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__ARM_FEATURE_DOTPROD)
  const bool has_dotprod = true;
#else
  const bool has_dotprod = false;
#endif
  return {{"neon_dotprod", &neon_dotprod::kKernels, has_dotprod}};
}
#else
std::vector<Candidate> vector_candidates() { return {}; }
#endif

std::vector<Candidate> supported() {
  std::vector<Candidate> all = vector_candidates();
  std::erase_if(all, [](const Candidate& candidate) { return !candidate.runs; });
  all.push_back({"portable", &portable::kKernels, true});
  return all;
}

}  // namespace

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const Candidate& candidate : supported()) names.push_back(candidate.name);
  return names;
}

const Kernels& kernels_for(const std::string& isa) {
  static const std::vector<Candidate> candidates = supported();  // cpuid traps in a guest
  for (const Candidate& candidate : candidates) {
    if (candidate.name == isa) return *candidate.kernels;
  }
  throw std::invalid_argument("this processor does not run the instruction set " + isa);
}

}  // namespace headstart
