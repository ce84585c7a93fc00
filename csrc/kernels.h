// The boundary between ordinary C++ and the code compiled once for each instruction set.
//
// Only plain data and function pointers may live here. An inline function would be compiled under
// every set of flags, and the linker would keep one copy: perhaps one this processor cannot run.
#pragma once

#include <cstddef>
#include <cstdint>

namespace headstart {

using std::byte;

// Only matrices have those after kFp32. kInt8Spans is stored as kInt8 is: see kernels/int8_spans.h.
enum class Dtype {
  kInt8,
  kBf16,
  kFp16,
  kFp32,
  kInt8Spans,
  kInt4,
  kInt4Unrotated,
  kInt4Iq4,
  kInt4Mxfp4,
  kInt4Even
};
constexpr int kDtypes = 10;
enum class Activation { kNone, kSilu, kGeluTanh, kRelu, kGelu, kSoftCap, kClampedSwiglu, kSigmoid };

// Every depth is padded with zeros to whole blocks, the width of the Hadamard rotation.
constexpr int kBlock = 64;

// A matrix is stored as panels of 16 output columns. One step along a panel holds one float, or
// four int8 values, of each column: a vector lane is an output, so no tile ends in a horizontal
// sum and each panel is read as one sequential stream. The layout is the same on every processor.
constexpr int kPanel = 16;

// Columns are padded to whole strips, and a thread takes a strip at a time.
constexpr int kStripPanels = 4, kStrip = kStripPanels * kPanel;
static_assert(kStrip == kBlock, "outputs are written to the end of their block");

// In int8, weights and keys come in sets of 16 that are no longer than this, which bounds their
// sums. Gaussian weights scaled to +-127 make sets about 150 long, so the limit costs little.
constexpr float kWeightLength = 216;

// What an int4 weight takes with its share of its group's step and offset, in 16ths of a byte.
constexpr int kInt4Sixteenths = 9;

// A page holds one head's keys, as panels with a column for each token, then its values.
constexpr int kPageTokens = 64;

// Softmax is taken over segments at fixed absolute positions, which then fold from the left. No
// rounding depends on how a prompt was chunked or on which thread took which segment. The keys and
// values of one segment (34 KB in int8, at 64 dimensions) stay in cache across many queries.
constexpr int kSegmentPages = 4, kSegmentTokens = kSegmentPages * kPageTokens;

// A partial: one query's attention over some keys. `depth` unnormalized outputs, then these two.
constexpr int kPartialMax = 0, kPartialSum = 1, kPartialExtra = 16;

struct Norm {
  const float* gain = nullptr;  // null: no normalization
  const float* bias = nullptr;
  float epsilon = 0;
  bool centered = false;  // LayerNorm rather than RMSNorm
};

// What follows a product and its bias: the activation and any gate, then the multiplier.
struct Epilogue {
  Activation activation = Activation::kNone;
  float multiplier = 1;
  // kSoftCap is limit * tanh(x / limit). kClampedSwiglu is gpt-oss's, which clamps the gate g from
  // above and the up u from both sides, and gives g * sigmoid(slope * g) * (u + 1).
  float limit = 0, slope = 0;
};

// One strip of an update's B. Each panel takes its own run of the ranks, as the parts of a fused
// matrix each have their own A.
struct UpdateStrip {
  const float* scales;  // one for each column. The weights follow them, as [ranks][kStrip]
  int bytes;            // of both
  int ranks, first_ranks[kStripPanels];
};

// What a LoRA adapter adds to a product: B (A x).
constexpr int kRankStep = 4;  // A is padded with zeros to a multiple of this many rows
struct Update {
  bool quantized;  // A and B are int8 rather than fp32. B's scales include A's
  int rank, depth;
  const byte* a;  // [rank][depth]
  const UpdateStrip* strips;
};

// out[row][rank] = A x, for zero-padded rows that share an update.
struct Projection {
  const Update* update;
  const float* rows;
  size_t row_stride;
  int row_count;
  float* out;
  size_t out_stride;
};

// For each row of a product, its update or null, and its A x.
struct UpdatedRows {
  const Update* const* updates = nullptr;  // null if no row has one
  const float* projected = nullptr;
  size_t stride = 0;
};

// out = epilogue(rows x weights + updates) + residual, for one strip of columns or one panel.
struct Product {
  const byte* rows;  // from MatrixFormat::encode
  size_t row_stride;
  int row_count;
  const byte* panels;
  const float* scales;
  const float* bias;   // may be null
  size_t bias_stride;  // from row to row. 0 if they share one
  int depth;
  int column;
  bool one_panel;  // never with a gate or with updates
  Epilogue epilogue;
  bool gated;             // panels alternate gate and up; the output is half as wide
  const float* residual;  // may be null; strided like `out`
  float* out;
  size_t out_stride;
  UpdatedRows updated;
};

// Queries that share one KV head, against one segment of that head's keys.
struct Segment {
  const byte* queries;  // from Format::encode, scaled for a base-2 softmax
  size_t query_stride;
  int query_count;
  const int* visible;  // for each query, how many keys it sees: ascending, all above `first_key`
  int window;          // of those, only this many of the last count
  float cap;           // if not 0, a score becomes cap * tanh(score / cap)
  int first_key;
  const byte* pages[kSegmentPages];
  const byte* next_pages[kSegmentPages];  // what this thread is likely to read next
  int depth;
  float* partials;
};

// One head of one text, in an encoder. Its rows are readable for a vector past their end.
constexpr int kTextQueries = 64;  // the most that attend at a time
struct TextHead {
  const float *queries, *keys, *values;
  size_t stride;
  int length, size;
  int first_query, end_query;
  float scale;        // for a base-2 softmax
  const float* bias;  // may be null. bias[query - key] is added to a score
  bool quantized;     // the products may be in int8
  float* out;
  size_t out_stride;
  // The rest is scratch. The size is padded to two panels, and the tokens to one.
  int padded_size;
  float *columns, *scores;                   // [size][kTextQueries] and [token][kTextQueries]
  float *quantized_keys, *quantized_values;  // a byte for each dimension of each token
  float* key_steps;                          // [size]
  float *value_log_scales, *value_factors;   // [token]
};

constexpr int kMaxTaps = 16;  // of a convolution

// Some tokens of one sequence, through one block of columns of one head's state.
constexpr int kDeltaRows =
    32;  // at most. Their values stay in the first-level cache with the state
struct DeltaRun {
  const float *queries, *keys;
  size_t stride;
  const float* factors;  // for each token, beta and then the decay
  size_t factor_stride;
  int rows, key_size;
  float* state;   // [key_size][kBlock]
  float* values;  // [rows][kBlock]. The outputs replace them
};

// Offsets within a page. Scales belong to tokens, so a stored token never changes as a page fills.
struct PageLayout {
  size_t keys, value_scales, values, end;  // the keys' scales come first
};

// A prefetch queue of scattered runs of memory. Kernels prefetch one run at a time as they work.
struct PrefetchQueue {
  const byte* base = nullptr;
  const ptrdiff_t *next = nullptr, *end = nullptr;
  int run_bytes = 0;  // whole pairs of lines
};
constexpr int kLinePair = 128;

// out[row][column] = scales[column] * the sum of weights[row][i] * (base + offsets[i])[column].
struct Combination {
  const byte* base;
  const ptrdiff_t* offsets;
  int count;
  const float* weights;
  size_t weight_stride;
  int rows;
  int columns;          // rounded up to a tile's, which divide kBlock
  const float* scales;  // may be null
  float* out;
  size_t out_stride;
};

// Queries from Format::encode against one page's keys: out[row][kPageTokens].
struct PageScores {
  const byte* queries;
  size_t query_stride;
  int rows;
  const byte* panels;
  const float* scales;
  int depth;
  float* out;
  size_t out_stride;
};

// out[row] += weights[row][token] x the first `count` values of one page.
struct PageMix {
  float* weights;  // overwritten
  size_t weight_stride;
  int rows;
  const byte* values;
  const float* scales;
  int count, depth;
  float* out;
  size_t out_stride;
};

// Queries against the int8 sketches of some pages, which are laid out [dimension / 4][token][4].
constexpr int kSketchGroup = 16;  // their dimensions are padded with zeros to a multiple of this
struct SketchScan {
  const byte *sketches, *scales;  // of a page at offset 0
  const ptrdiff_t* pages;
  int page_count, dimensions;
  const float* queries;
  size_t query_stride;
  int rows;
  float* out;
  size_t out_stride;
};

// A scan reads every token's scales, so both are packed into one float, the joint scale. It is the
// key's scale to within 0.2%, and its low bits hold the top bits of the value's, after the sign.
constexpr int kValueScaleBits = 15, kValueScaleShift = 31 - kValueScaleBits;

// Lists the rows and scales of the tokens whose keys are above a threshold. A block past the end of
// each list is overwritten.
struct Lookup {
  const int32_t* keys;  // for every slot of the pages
  int32_t threshold;
  const byte* joint_scales;  // of a page at offset 0; null unless quantized
  const ptrdiff_t* pages;
  int page_count;
  int rows, row_bytes;  // within a page
  ptrdiff_t* offsets;
  float *key_scales, *value_scales;
};

// Lists the tokens whose exponent, (logit - top) * factor, is at least `least_exponent`, and their
// weights of 2^exponent. It skips the blocks whose sums are below `least_block_sum`. The lists have
// room for every block.
struct LikelyTokens {
  const float* logits;
  int count;
  float top, factor, least_exponent;
  const float* block_sums;
  float least_block_sum;
  int32_t* tokens;
  float* weights;
};

// The kernels of one type of matrix. A `float*` argument is a zero-padded row, and is overwritten.
struct MatrixFormat {
  size_t (*encoded_bytes)(int depth);
  void (*encode)(float* x, int depth, byte* row);
  // Encodes what `encode` would lose by rounding. Null for floats.
  void (*encode_error)(float* x, int depth, byte* row);
  // `weights` is followed by room for `depth` more floats.
  void (*store_column)(float* weights, int depth, byte* panels, float* scales, int column);
  void (*multiply)(const Product&);
};

// The same for one type of keys and values.
struct Format {
  size_t (*encoded_bytes)(int depth);
  void (*encode)(float* x, int depth, byte* row);

  PageLayout (*page_layout)(int depth);
  void (*store_token)(float* key, float* value, int depth, byte* page, int slot);
  void (*attend)(const Segment&);
  void (*finish_attention)(float* partial, int depth);  // leaves the output in place

  void (*score_page)(const PageScores&);
  void (*score_picked)(const PageScores&, PrefetchQueue&);  // the same, for a group of query heads
  void (*mix_page)(const PageMix&, PrefetchQueue&);
  // These make a page's keys or values from tokens that are stored as rows, at base + offsets[i].
  // The offsets go on for another page, which is prefetched.
  void (*gather_keys)(const byte* base, const ptrdiff_t* offsets, int depth, byte* to,
                      PrefetchQueue&);
  void (*gather_values)(const byte* base, const ptrdiff_t* offsets, int depth, byte* to,
                        PrefetchQueue&);
  // Writes x[i] * factor to plane[i][slot], unrotated.
  void (*store_sketch)(const float* x, int dimensions, float factor, byte* plane, int slot);
  void (*combine)(const Combination&, PrefetchQueue&);
};

struct Kernels {
  int tile_rows;  // row counts that are multiples of this run fastest
  MatrixFormat matrices[kDtypes];
  Format formats[4];

  // Each of these three writes `width` floats, then zeros up to the end of the block.
  void (*widen)(const byte* source, Dtype, int width, float* out);
  void (*normalize)(const float* x, int width, const Norm&, float* out);
  // `cos_sin` holds `pairs` cosines, then as many sines. Element i rotates with element i + pairs.
  void (*load_head)(const float* x, int width, const float* cos_sin, int pairs, float scale,
                    float* out);

  // out += factor * x, to the end of the last vector.
  void (*add_scaled)(const float* x, float factor, int width, float* out);

  void (*project)(const Projection&);

  void (*fold)(float* totals, const float* partials, int rows, int depth);
  void (*attend_text)(const TextHead&);
  // `weights` has a row for each tap and one for the bias, each padded to blocks.
  void (*convolve)(const float* const* inputs, int taps, const float* weights, int width, bool silu,
                   float* out);
  void (*delta_rule)(const DeltaRun&);

  // The first of the largest logits, or -1 if any is NaN.
  int (*likeliest)(const float* logits, int count);
  // For each block of logits, the sum of 2^((logit - top) * factor). The last may be partial.
  void (*sum_weights)(const float* logits, int count, float top, float factor, float* sums);
  int (*list_likely)(const LikelyTokens&);  // returns how many

  // These take whole blocks.
  float (*largest)(const float* x, int count, PrefetchQueue&);
  // x = 2^(x - top). Returns the sum. A rough result errs by 6%, and is only good for ranking.
  float (*exponentiate)(float* x, int count, float top, bool rough, PrefetchQueue&);
  // The first row becomes the sum of them all, each times its factor.
  void (*add_rows)(float* x, size_t stride, const float* factors, int rows, int count,
                   PrefetchQueue&);
  // Leaves exactly `wanted` keys above the result, by lowering the last of any that tie.
  // Keys of INT32_MIN are never chosen.
  int32_t (*threshold)(int32_t* keys, int count, int wanted, PrefetchQueue&);

  void (*look_up)(const Lookup&, PrefetchQueue&);

  // For int8 sketches that are always scored whole: a third of the work of Format::combine.
  void (*store_in_quads)(const float* x, int dimensions, float factor, byte* plane, int slot);
  void (*scan_quads)(const SketchScan&, PrefetchQueue&);

  double (*peak_int8)();
  double (*peak_fp32)();
  void (*peak_read)(const byte* data, size_t bytes);
};

// Kernels for instructions that multiply whole tiles of int8, such as AMX. The integer sums are
// exact and the rest is an instruction set's own code, so they give that set's bits.
struct MatrixUnit {
  const char* name;
  bool needs_trial;  // it has never run on real hardware: see matrix_unit.h
  int tile_rows;
  // Any of these may be null.
  void (*multiply[kDtypes])(const Product&);  // for a whole strip, and at least a tile of rows
  void (*attend)(const Segment&);             // in int8. It reads the queries as whole tiles
};

}  // namespace headstart
