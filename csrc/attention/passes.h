// The attention passes (dense, block-sparse, selective, evicting) and the inputs that they share.
#pragma once

#include <array>
#include <cmath>
#include <cstring>
#include <numbers>
#include <span>

#include "attention/layout.h"
#include "batch.h"

namespace headstart {

constexpr float kMasked = -std::numeric_limits<float>::infinity();

struct Query {
  int sequence, row, out_row;
  int visible;  // how many keys it sees, its own included
};
using Queries = std::span<const Query>;

// The pages of one layer.
struct LayerPages {
  byte* base;
  size_t page_stride, head_stride;
  Batch::Ints starts, numbers;
  Batch::Ints firsts = {};  // for each sequence, how many pages it has freed. Empty if none has

  byte* at(int page, int kv_head) const {
    return base + page * page_stride + kv_head * head_stride;
  }
  // A freed page is masked, but may be read with its segment. The first page that is left stands in
  // for it, since a weight of zero needs a finite value.
  byte* of(int sequence, int index, int kv_head) const {
    if (!firsts.empty()) index = std::max(0, index - firsts[sequence]);
    return at(numbers[starts[sequence] + index], kv_head);
  }
};

struct LayerStep {
  Runtime& runtime;
  const AttentionShape& shape;
  const HeadLayout& layout;
  const Scoring& scoring;
  const Batch& batch;
  Rows qkv, cos_sin, out;

  // As in a layer that shares another's keys and values. It has a row for each row of `out`.
  bool has_only_queries() const { return qkv.width == shape.heads * shape.head_size; }
  const float* head_at(int row, int head) const { return qkv[row] + head * shape.head_size; }
  const float* query_at(const Query& query, int head) const {
    return head_at(has_only_queries() ? query.out_row : query.row, head);
  }

  size_t query_stride() const {
    return round_up<size_t>(layout.format.encoded_bytes(layout.depth), 64);
  }
  size_t partial_stride() const { return layout.depth + kPartialExtra; }

  float base_2_cap() const { return scoring.cap * std::numbers::log2e_v<float>; }

  // Scaled by log2(e), so that the softmax can use exp2.
  void load_query(const Query& query, int head, float* to) const {
    float scale = scoring.scale * std::numbers::log2e_v<float>;
    if (scoring.growth) {
      const float periods = batch.positions[query.row] / scoring.growth_period;
      scale *= 1 + scoring.growth * std::log1p(periods);
    }
    load_head(query_at(query, head), query.row, true, scale, to);
  }
  void encode_query(const Query& query, int head, float* spare, byte* to) const {
    load_query(query, head, spare);
    layout.format.encode(spare, layout.depth, to);
  }
  void load_key(int row, int kv_head, float* to) const {
    load_head(head_at(row, shape.heads + kv_head), row, true, 1, to);
  }
  void load_value(int row, int kv_head, float* to) const {
    load_head(head_at(row, shape.heads + shape.kv_heads + kv_head), row, false, 1, to);
  }
  void finish(const Query& query, int head, float* partial) const {
    if (!scoring.sinks.empty()) {
      float* figures = partial + layout.depth;
      const float sink = scoring.sinks[head] * std::numbers::log2e_v<float>;
      figures[kPartialSum] += std::exp2(sink - figures[kPartialMax]);
    }
    layout.format.finish_attention(partial, layout.depth);
    std::memcpy(out[query.out_row] + head * shape.head_size, partial,
                shape.head_size * sizeof(float));
  }

  // Null unless the runtime has one for this attention.
  const MatrixUnit* unit() const {
    const MatrixUnit* unit = runtime.matrix_unit;
    return unit && unit->attend && shape.dtype == Dtype::kInt8 ? unit : nullptr;
  }
  void attend(const Segment& segment) const {
    const bool on_unit = unit() && 2 * segment.query_count >= unit()->tile_rows;
    (on_unit ? unit()->attend : layout.format.attend)(segment);
  }

  // The scores of encoded queries for a page of panels.
  void score(const byte* queries, int rows, const byte* page, float* to, size_t stride) const {
    layout.format.score_page({queries, query_stride(), rows, page + layout.panels.keys,
                              reinterpret_cast<const float*>(page), layout.depth, to, stride});
  }

  // Another core may have written these rows, so they are seldom in a nearby cache.
  void prefetch_heads(const float* first, int row, int count) const {
    prefetch(first, count * shape.head_size * sizeof(float));
    if (cos_sin.width) prefetch(cos_sin[row], cos_sin.width * sizeof(float));
  }

  void prefetch_keys_after(int row, int first, int count) const {  // and the values
    if (++row == batch.size()) return;
    prefetch_heads(head_at(row, shape.heads + first), row, count);
    prefetch(head_at(row, shape.heads + shape.kv_heads + first),
             count * shape.head_size * sizeof(float));
  }
  void prefetch_queries(const Query& query, int first, int count) const {
    prefetch_heads(query_at(query, first), query.row, count);
  }
  void prefetch_out(const Query& query, int first, int count) const {
    prefetch(out[query.out_row] + first * shape.head_size, count * shape.head_size * sizeof(float));
  }

  void load_head(const float* head, int row, bool rotate, float scale, float* to) const {
    const int pairs = rotate ? cos_sin.width / 2 : 0;
    runtime.kernels.load_head(head, shape.head_size, pairs ? cos_sin[row] : nullptr, pairs, scale,
                              to);
  }
};

// Cuts each worker's scratch memory into arrays. `lay_out` is called with one of these twice for
// the first worker: once only to learn the size.
class Arena {
 public:
  template <class T>
  T* take(size_t count) {
    T* taken = base_ ? reinterpret_cast<T*>(base_ + used_) : nullptr;
    used_ += round_up<size_t>(count * sizeof(T), 64);
    return taken;
  }

  template <class LayOut>
  static auto for_workers(Runtime& runtime, const LayOut& lay_out) {
    Arena arena;
    lay_out(arena);
    const auto memory = runtime.partials.reserve_each<byte>(runtime.pool.size(), arena.used_);
    std::vector<decltype(lay_out(arena))> rooms;
    for (int worker = 0; worker < runtime.pool.size(); ++worker) {
      arena.base_ = memory[worker], arena.used_ = 0;
      rooms.push_back(lay_out(arena));
    }
    return rooms;
  }

 private:
  byte* base_ = nullptr;
  size_t used_ = 0;
};

// Attends to every key, from pages of panels. `log_totals`, unless null, gets log2 of each
// softmax's denominator, as [out row][head].
void attend_densely(const LayerStep&, const LayerPages&, Queries, float* log_totals);

// Sparse prefill: attends only to the pages that matter to a block of neighbouring queries.
void attend_by_blocks(const LayerStep&, const LayerPages&, Queries);

// Sparse decode: attends only to the tokens that their sketches rank highest, from pages of rows.
enum Stage { kProjection, kSketchScores, kSelection, kExactScores, kSoftmax, kValues, kStages };
struct alignas(64) StageSeconds : std::array<double, kStages> {};
void attend_selectively(const LayerStep&, const LayerPages&, Queries,
                        std::span<StageSeconds> by_worker /* or none, to time nothing */);
void store_rows(const LayerStep&, const LayerPages&);
// Copies of the pages that these queries see, as panels.
LayerPages as_panels(const LayerStep&, const LayerPages&, Queries, Scratch& memory,
                     std::vector<int32_t>& numbers);

// H2O: adds up the attention that each key receives, and evicts the keys with the lowest totals.
void sum_and_evict(const LayerStep&, const LayerPages&, Queries, const float* log_totals);

// Writes the indices of the `wanted` largest keys, ascending. Of equal keys the first win.
// The keys are overwritten, up to the end of their last block.
inline void choose_largest(const Kernels& kernels, int32_t* keys, int count, int wanted,
                           int32_t* out) {
  const int padded = round_up(count, kBlock);
  std::fill(keys + count, keys + padded, INT32_MIN);
  PrefetchQueue none;
  const int32_t threshold = kernels.threshold(keys, padded, wanted, none);
  for (int i = 0, found = 0; found < wanted; ++i) out[found] = i, found += keys[i] > threshold;
}

inline int max_visible(Queries queries) {
  return std::ranges::max(queries, {}, &Query::visible).visible;
}

// Takes the longest prefix of `queries` for which together(first, query) holds.
template <class Together>
Queries take_run(Queries& queries, const Together& together) {
  size_t count = 1;
  while (count < queries.size() && together(queries[0], queries[count])) ++count;
  const Queries run = queries.first(count);
  queries = queries.subspan(count);
  return run;
}

inline bool same_sequence(const Query& a, const Query& b) { return a.sequence == b.sequence; }

}  // namespace headstart
