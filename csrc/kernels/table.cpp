// Compiled once for each instruction set, into the namespace HEADSTART_ISA.
#include "kernels/attention.h"
#include "kernels/bidirectional.h"
#include "kernels/floats.h"
#include "kernels/int4.h"
#include "kernels/int4_packing.h"
#include "kernels/int8.h"
#include "kernels/int8_spans.h"
#include "kernels/linear.h"
#include "kernels/logits.h"
#include "kernels/peak.h"
#include "kernels/ranking.h"
#include "kernels/recurrent.h"
#include "kernels/rows.h"
#include "kernels/scattered.h"
#include "kernels/sketches.h"
#ifdef HEADSTART_SHORT_SUMS
#include "kernels/int8_short_prefill.h"
#else
#include "kernels/int8_prefill.h"
#endif

namespace headstart::HEADSTART_ISA {

template <class F>
constexpr MatrixFormat kMatrix = {F::encoded_bytes, F::encode, nullptr, F::store_column,
                                  multiply<F>};

constexpr MatrixFormat kInt8Matrix = {
    .encoded_bytes = Int8Format::encoded_bytes,
    .encode = Int8Format::encode,
    .encode_error = encode_error<true, Int8Products::encode<true>, Int8Format::encode>,
    .store_column = Int8Format::store_column,
    .multiply = multiply_int8,
};

constexpr MatrixFormat kInt8SpansMatrix = {
    .encoded_bytes = Int8SpansFormat::encoded_bytes,
    .encode = Int8SpansFormat::encode<false>,
    .encode_error =
        encode_error<true, Int8SpansFormat::encode<true>, Int8SpansFormat::encode<false>>,
    .store_column = Int8SpansFormat::store_column,
    .multiply = multiply<Int8SpansFormat>,
};

template <const Int4Kind& Kind, bool LeavesError>
void encode_int4(float* x, int depth, byte* row) {
  encode_for_int4<Kind.rotated, used(Kind.expansion), LeavesError>(Kind, x, depth, row);
}

template <const Int4Kind& Kind>
constexpr MatrixFormat kInt4Matrix = {
    .encoded_bytes = int4_encoded_bytes,
    .encode = encode_int4<Kind, false>,
    .encode_error = encode_error<Kind.rotated, encode_int4<Kind, true>, encode_int4<Kind, false>>,
    .store_column = store_int4_column<Kind>,
    .multiply = [](const Product& p) { multiply_int4<used(Kind.expansion)>(Kind, p); },
};

template <class F>
constexpr Format kFormat = {
    .encoded_bytes = F::encoded_bytes,
    .encode = F::encode,
    .page_layout = page_layout<F>,
    .store_token = store_token<F>,
    .attend = attend<F>,
    .finish_attention = finish_attention<F>,
    .score_page = score_page<F>,
    .score_picked = score_picked<F>,
    .mix_page = mix_page<F>,
    .gather_keys = gather_keys<F::kElementBytes>,
    .gather_values = gather_values<F::kElementBytes>,
    .store_sketch = store_sketch<typename F::Stored>,
    .combine = combine<typename F::Stored>,
};

// constinit: an initializer would run when the library loads, before any processor check.
extern constinit const Kernels kKernels = {
    .tile_rows = kTileRows,
    .matrices = {kInt8Matrix, kMatrix<FloatFormat<Bf16>>, kMatrix<FloatFormat<Fp16>>,
                 kMatrix<FloatFormat<Fp32>>, kInt8SpansMatrix, kInt4Matrix<kRotated>,
                 kInt4Matrix<kWideEven>, kInt4Matrix<kIq4>, kInt4Matrix<kMxfp4>,
                 kInt4Matrix<kEven>},
    .formats = {kFormat<Int8Format>, kFormat<FloatFormat<Bf16>>, kFormat<FloatFormat<Fp16>>,
                kFormat<FloatFormat<Fp32>>},
    .widen = widen,
    .normalize = normalize,
    .load_head = load_head,
    .add_scaled = add_scaled,
    .project = project,
    .fold = fold,
    .attend_text = attend_text,
    .convolve = convolve,
    .delta_rule = delta_rule,
    .likeliest = likeliest,
    .sum_weights = sum_weights,
    .list_likely = list_likely,
    .largest = largest,
    .exponentiate = exponentiate,
    .add_rows = add_rows,
    .threshold = threshold,
    .look_up = look_up,
    .store_in_quads = store_in_quads,
    .scan_quads = scan_quads,
    .peak_int8 = peak_int8,
    .peak_fp32 = peak_fp32,
    .peak_read = peak_read,
};

}  // namespace headstart::HEADSTART_ISA
