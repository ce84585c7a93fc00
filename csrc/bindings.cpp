// The module headstart._native. src/headstart/_native.pyi gives its types.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cmath>

#include "ceilings.h"
#include "file_copy.h"
#include "matrix_unit.h"
#include "plan.h"
#include "sampler.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace headstart;

namespace {

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using IntArray = Array<const int32_t, 1>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

template <class T>
std::span<T> span_of(const Array<T, 1>& array) {
  return {array.data(), array.size()};
}

// A copy, since Python may keep it. The caller holds the GIL.
nb::object to_numpy(const Rows& rows) {
  const nb::ndarray<nb::numpy, float, nb::ndim<2>> view(
      rows.data, {size_t(rows.count), size_t(rows.width)}, {}, {int64_t(rows.stride), 1});
  return nb::cast(view, nb::rv_policy::copy);
}

// Lets a closure hold a Python function, and be copied, without the GIL.
std::shared_ptr<nb::callable> shared(nb::callable function) {
  return {new nb::callable(std::move(function)), [](nb::callable* held) {
            const nb::gil_scoped_acquire gil;
            delete held;
          }};
}

Ranker as_ranker(nb::callable rank) {
  return [rank = shared(rank)](int kv_head, const Rows& queries, const Rows& keys, float* out) {
    const nb::gil_scoped_acquire gil;
    const auto ranks =
        nb::cast<Array<const float, 1>>((*rank)(kv_head, to_numpy(queries), to_numpy(keys)));
    require(ranks.size() == size_t(keys.width), "the ranks do not fit the keys");
    std::ranges::copy(span_of(ranks), out);
  };
}

void bind_weights(nb::module_& m) {
  nb::enum_<Dtype>(m, "Dtype")
      .value("int8", Dtype::kInt8)
      .value("bf16", Dtype::kBf16)
      .value("fp16", Dtype::kFp16)
      .value("fp32", Dtype::kFp32)
      .value("int8_spans", Dtype::kInt8Spans)
      .value("int4", Dtype::kInt4)
      .value("int4_unrotated", Dtype::kInt4Unrotated)
      .value("int4_iq4", Dtype::kInt4Iq4)
      .value("int4_mxfp4", Dtype::kInt4Mxfp4)
      .value("int4_even", Dtype::kInt4Even);

  // Takes rows of raw bytes, since numpy has no bf16.
  nb::class_<Tensor>(m, "Tensor")
      .def(
          "__init__",
          [](Tensor* self, Array<const uint8_t, 2> bytes, Dtype dtype) {
            require(is_float(dtype), "a tensor holds floats");
            const size_t width = bytes.shape(1) / bytes_of(dtype);
            new (self) Tensor{reinterpret_cast<const byte*>(bytes.data()), dtype,
                              static_cast<int>(bytes.shape(0)), static_cast<int>(width)};
          },
          "bytes"_a.noconvert(), "dtype"_a, nb::keep_alive<1, 2>());

  nb::class_<NormWeights>(m, "Norm").def(
      nb::init<std::vector<float>, std::vector<float>, float, bool>(), "gain"_a, "bias"_a,
      "epsilon"_a, "centered"_a);

  // Bytes for packed weights: zeroed, on huge pages, and freed with the last view of them.
  m.def("allocate", [](size_t bytes) {
    auto* mapping = new Mapping(bytes);
    const nb::capsule owner(mapping, [](void* p) noexcept { delete static_cast<Mapping*>(p); });
    return nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>(mapping->data(), {bytes}, owner);
  });

  m.def(
      "copy_of_file",
      [](int descriptor, size_t start, size_t bytes) {
        auto* copy = new FileCopy(descriptor, start, bytes);
        const nb::capsule owner(copy, [](void* p) noexcept { delete static_cast<FileCopy*>(p); });
        return nb::ndarray<nb::numpy, const uint8_t, nb::ndim<1>>(copy->memory().data(), {bytes},
                                                                  owner);
      },
      "descriptor"_a, "start"_a, "bytes"_a);
  m.def("interleave_memory", &interleave_memory, "nodes"_a);

  nb::class_<MatrixLayout>(m, "MatrixLayout")
      .def(nb::init<Dtype, int, int, bool>(), "dtype"_a, "inputs"_a, "outputs"_a, "gated"_a)
      .def_prop_ro("bytes", &MatrixLayout::bytes);

  m.def(
      "pack",
      [](Runtime& runtime, const MatrixLayout& layout, Array<uint8_t, 1> memory, int first,
         const Tensor& weights) {
        const nb::gil_scoped_release released;
        return pack(runtime, layout, std::as_writable_bytes(span_of(memory)), first, weights);
      },
      "runtime"_a, "layout"_a, "memory"_a.noconvert(), "first"_a, "weights"_a);

  nb::class_<Matrix>(m, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, Runtime& runtime, const MatrixLayout& layout,
             Array<const uint8_t, 1> memory, const std::vector<float>& bias) {
            new (self) Matrix(runtime, layout, std::as_bytes(span_of(memory)), bias);
          },
          "runtime"_a, "layout"_a, "memory"_a.noconvert(), "bias"_a, nb::keep_alive<1, 2>(),
          nb::keep_alive<1, 4>());

  nb::class_<LowRank>(m, "LowRank")
      .def(nb::init<const MatrixLayout&, const Tensor&, const Tensor&>(), "layout"_a, "a"_a, "b"_a);
}

void bind_runtime(nb::module_& m) {
  nb::class_<Ceilings>(m, "Ceilings")
      .def_ro("int8_operations", &Ceilings::int8_operations)
      .def_ro("fp32_operations", &Ceilings::fp32_operations)
      .def_ro("bytes_read", &Ceilings::bytes_read);
  nb::class_<UnitTrial>(m, "UnitTrial")
      .def_ro("same_bits", &UnitTrial::same_bits)
      .def_ro("speedup", &UnitTrial::speedup)
      .def_prop_ro("passed", &UnitTrial::passed);

  nb::class_<Runtime>(m, "Runtime")
      .def(nb::new_(
               [](const std::string& isa, int threads, const std::vector<ThreadPool::Cpus>& cpus) {
                 return std::make_shared<Runtime>(isa, threads, cpus);
               }),
           "isa"_a, "threads"_a, "cpus"_a)
      .def(
          "use_matrix_unit",
          [](Runtime& self, const MatrixUnit& unit) {
            const auto lock = self.lock();
            self.matrix_unit = &unit;
          },
          "unit"_a, WithoutGil())
      .def_ro("matrix_unit", &Runtime::matrix_unit)
      .def("try_matrix_unit", &try_matrix_unit, "unit"_a, WithoutGil())
      .def("measure_ceilings", &measure_ceilings, WithoutGil())
      .def(
          "start_recording",
          [](Runtime& self) {
            const auto lock = self.lock();
            self.pool.start_recording();
          },
          WithoutGil())
      .def(
          "stop_recording",
          [](Runtime& self) {
            const auto lock = self.lock();
            return self.pool.stop_recording();
          },
          WithoutGil())
      .def(
          "page_bytes",
          [](const Runtime& self, const std::vector<AttentionShape>& shapes) {
            return PagedAttention::page_bytes(self, shapes);
          },
          "shapes"_a);

  nb::class_<MatrixUnit>(m, "MatrixUnit")
      .def_ro("name", &MatrixUnit::name)
      .def_ro("needs_trial", &MatrixUnit::needs_trial);
  m.def("matrix_unit_for", &matrix_unit_for, "isa"_a, nb::rv_policy::reference);
}

void bind_plan(nb::module_& m) {
  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::kNone)
      .value("silu", Activation::kSilu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("relu", Activation::kRelu)
      .value("gelu", Activation::kGelu)
      .value("soft_cap", Activation::kSoftCap)
      .value("clamped_swiglu", Activation::kClampedSwiglu)
      .value("sigmoid", Activation::kSigmoid);
  nb::class_<Epilogue>(m, "Epilogue")
      .def(nb::init<Activation, float, float, float>(), "activation"_a, "multiplier"_a,
           "limit"_a = 0, "slope"_a = 0);
  nb::class_<Experts>(m, "Experts")
      .def(nb::init<std::vector<Matrix>, std::vector<Matrix>, Epilogue, Epilogue, int, bool>(),
           "ins"_a, "outs"_a, "after_in"_a, "after_out"_a, "per_row"_a, "renormalizes"_a,
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>());

  nb::class_<Policy>(m, "Policy")
      .def(nb::init<int, int, int, int, bool, bool, float>(), "keep_first"_a, "keep_last"_a,
           "sketched"_a, "scored"_a, "ranks_outside"_a, "evicts"_a, "coverage"_a);
  nb::class_<AttentionShape>(m, "AttentionShape")
      .def(nb::init<int, int, int, Dtype, Policy>(), "heads"_a, "kv_heads"_a, "head_size"_a,
           "dtype"_a, "policy"_a);
  nb::class_<Scoring>(m, "Scoring")
      .def(
          "__init__",
          [](Scoring* self, float scale, int window, float cap, std::vector<float> sinks,
             float growth, int growth_period, std::vector<float> basis,
             std::optional<nb::callable> rank) {
            if (!basis.empty()) basis.resize(basis.size() + kBlock);
            new (self) Scoring{scale,
                               window,
                               cap,
                               std::move(sinks),
                               growth,
                               growth_period,
                               std::move(basis),
                               rank ? as_ranker(*rank) : Ranker{}};
          },
          "scale"_a, "window"_a, "cap"_a, "sinks"_a, "growth"_a, "growth_period"_a, "basis"_a,
          "rank"_a.none());

  nb::class_<BidirectionalAttention>(m, "BidirectionalAttention")
      .def(nb::init<int, int, float, std::vector<float>, bool, bool>(), "heads"_a, "head_size"_a,
           "scale"_a, "bias"_a, "quantized"_a, "first_only"_a);

  nb::class_<Convolution>(m, "Convolution")
      .def(nb::init<int, std::vector<float>, std::vector<float>, bool, size_t>(), "taps"_a,
           "weights"_a, "bias"_a, "silu"_a, "state_offset"_a);
  nb::class_<DeltaRule>(m, "DeltaRule")
      .def(nb::init<int, int, int, std::vector<float>, std::vector<float>, size_t>(), "key_heads"_a,
           "key_size"_a, "value_size"_a, "rates"_a, "biases"_a, "state_offset"_a);

  nb::class_<Plan>(m, "Plan")
      .def(nb::init<std::shared_ptr<Runtime>, std::vector<AttentionShape>, int, std::vector<int>>(),
           "runtime"_a, "shapes"_a, "pages"_a, "groups"_a)
      .def(nb::init<std::shared_ptr<Runtime>>(), "runtime"_a)
      .def("add_embed", &Plan::add_embed, "table"_a, "by_position"_a, "multiplier"_a,
           "residual"_a.none(), "out"_a, nb::keep_alive<1, 2>())
      .def("add_cos_sin", &Plan::add_cos_sin, "frequencies"_a, "magnitude"_a, "out"_a)
      .def("add_linear", &Plan::add_linear, "matrix"_a, "x"_a, "norm"_a.none(), "epilogue"_a,
           "residual"_a.none(), "out"_a, "updates"_a, nb::keep_alive<1, 2>())
      .def("add_experts", &Plan::add_experts, "experts"_a, "x"_a, "norm"_a.none(), "logits"_a,
           "residual"_a.none(), "out"_a, nb::keep_alive<1, 2>())
      .def("add_norm", &Plan::add_norm, "x"_a, "norms"_a, "residual"_a.none(), "out"_a)
      .def("add_attend", &Plan::add_attend, "layer"_a, "qkv"_a, "cos_sin"_a.none(), "scoring"_a,
           "outputs_only"_a, "out"_a)
      .def("add_attend_bidirectionally", &Plan::add_attend_bidirectionally, "qkv"_a, "attention"_a,
           "out"_a)
      .def("add_convolve", &Plan::add_convolve, "x"_a, "convolution"_a, "out"_a)
      .def("add_delta_rule", &Plan::add_delta_rule, "qkv"_a, "gates"_a, "rule"_a, "out"_a)
      .def("add_multiply", &Plan::add_multiply, "x"_a, "factor"_a, "by"_a.none(), "first"_a,
           "out"_a)
      .def(
          "add_observer",
          [](Plan& self, std::vector<int> buffers, nb::callable observe) {
            self.add_observer(buffers, [observe = shared(observe)](const std::vector<Rows>& shown) {
              const nb::gil_scoped_acquire gil;
              nb::list arrays;
              for (const Rows& rows : shown) arrays.append(to_numpy(rows));
              (*observe)(*arrays);
            });
          },
          "buffers"_a, "observe"_a)
      .def(
          "add_all_reduce",
          [](Plan& self, int x, nb::callable sum) {
            self.add_all_reduce(x, [sum = shared(sum)](const Rows& rows) {
              const nb::gil_scoped_acquire gil;
              // A copy, since an aborted collective may go on writing to it.
              const nb::object terms = to_numpy(rows);
              (*sum)(terms);
              const auto sums = nb::cast<Array<const float, 2>>(terms);
              for (int i = 0; i < rows.count; ++i) std::copy_n(&sums(i, 0), rows.width, rows[i]);
            });
          },
          "x"_a, "sum"_a)
      .def("add_select_outputs", &Plan::add_select_outputs, "x"_a, "out"_a)
      .def("set_head", &Plan::set_head, "matrix"_a, "x"_a, "norm"_a.none(), "epilogue"_a,
           nb::keep_alive<1, 2>())
      .def("step",
           [](Plan& self, IntArray tokens, IntArray positions, IntArray slot_mapping,
              IntArray query_start_loc, IntArray seq_lens, IntArray page_starts, IntArray pages,
              IntArray output_rows, IntArray kv_budget, IntArray states, IntArray state_rows,
              IntArray first_pages, IntArray adapters, bool precise) {
             const nb::gil_scoped_release released;
             self.step({span_of(tokens), span_of(positions), span_of(slot_mapping),
                        span_of(query_start_loc), span_of(seq_lens), span_of(page_starts),
                        span_of(pages), span_of(output_rows), span_of(kv_budget), span_of(states),
                        span_of(state_rows), span_of(first_pages), span_of(adapters), precise});
           })
      .def("advance",
           [](Plan& self, IntArray tokens, IntArray positions, IntArray query_start_loc, int first,
              double max_seconds) {
             const nb::gil_scoped_release released;
             const Batch::Ints starts = span_of(query_start_loc);
             require(!starts.empty(), "the batch is empty");
             Batch batch{};
             batch.tokens = span_of(tokens), batch.positions = span_of(positions);
             batch.query_start_loc = starts, batch.output_rows = starts.first(starts.size() - 1);
             return self.advance(batch, first, max_seconds);
           })
      .def("rows", [](const Plan& self, int buffer) { return to_numpy(self.rows(buffer)); })
      .def(
          "head",
          [](Plan& self, int first_row, Array<float, 2> out) {
            const nb::gil_scoped_release released;
            self.head(first_row, {out.data(), out.shape(1), static_cast<int>(out.shape(0)),
                                  self.vocabulary()});
          },
          "first_row"_a, "out"_a.noconvert())
      .def(
          "sample_and_decode_ahead",
          [](Plan& self, const std::vector<std::tuple<double, int, double, double, double>>& rows,
             const std::vector<int32_t>& kv_budget) {
            std::vector<Draw> draws;
            for (const auto& [temperature, top_k, top_p, min_p, uniform] : rows) {
              require(temperature >= 0 && top_k >= 0, "the sampling is out of range");
              draws.push_back({temperature, top_k, top_p, min_p, uniform});
            }
            return self.sample_and_decode_ahead(draws, kv_budget);
          },
          "draws"_a, "kv_budget"_a, WithoutGil())
      .def(
          "decode_ahead",
          [](Plan& self, const std::vector<int32_t>& tokens,
             const std::vector<int32_t>& kv_budget) { self.decode_ahead(tokens, kv_budget); },
          "tokens"_a, "kv_budget"_a, WithoutGil())
      .def("is_decoding_ahead", &Plan::is_decoding_ahead)
      .def("drop_next_step", &Plan::drop_next_step, WithoutGil())
      .def(
          "pages",
          [](Plan& self) {
            return nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>(self.pages().data(),
                                                                {self.pages().size()});
          },
          nb::rv_policy::reference_internal)
      .def("take_profile", &Plan::take_profile, WithoutGil())
      .def("take_stages", &Plan::take_stages, WithoutGil());
}

void bind_sampler(nb::module_& m) {
  using Logits = Array<const float, 1>;
  static constexpr auto top_of = [](const Logits& logits, size_t best) {
    require(best < logits.size() && std::isfinite(logits(best)), "no logit is finite");
    return logits(best);
  };
  struct Sampler {
    const Kernels* kernels;
    Sampling sampling;
  };
  nb::class_<Sampler>(m, "Sampler")
      .def(
          "__init__",
          [](Sampler* self, const std::string& isa, float inverse_temperature, int top_k,
             double top_p, float min_p) {
            require(inverse_temperature > 0 && top_k >= 0, "the sampling is out of range");
            new (self) Sampler{&kernels_for(isa), {inverse_temperature, {top_k, top_p, min_p}}};
          },
          "isa"_a, "inverse_temperature"_a, "top_k"_a, "top_p"_a, "min_p"_a)
      .def(
          "draw",
          [](const Sampler& self, Logits logits, size_t best, double uniform) {
            return draw_token(*self.kernels, span_of(logits), top_of(logits, best), self.sampling,
                              uniform);
          },
          "logits"_a, "best"_a, "uniform"_a);

  m.def(
      "mask_logits",
      [](Array<float, 1> logits, const nb::bytes& allowed) {
        mask_logits(span_of(logits), {static_cast<const uint8_t*>(allowed.data()), allowed.size()});
      },
      "logits"_a.noconvert(), "allowed"_a);
  m.def(
      "rank_tokens",
      [](const std::string& isa, Logits logits, size_t best, size_t token, uint16_t count) {
        require(token < logits.size(), "the token is out of range");
        Ranking ranking = rank_tokens(kernels_for(isa), span_of(logits), top_of(logits, best),
                                      static_cast<int>(token), count);
        return std::tuple(ranking.log_total, ranking.rank, std::move(ranking.best));
      },
      "isa"_a, "logits"_a, "best"_a, "token"_a, "count"_a);
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // runtimes are meant to last as long as the process
  m.attr("BLOCK") = kBlock;
  m.attr("BY_BLOCKS") = Batch::kByBlocks;
  m.attr("PAGE_TOKENS") = kPageTokens;
  m.def("supported_isas", &supported_isas);
  bind_runtime(m);
  bind_weights(m);
  bind_plan(m);
  bind_sampler(m);
}
