// Block-sparse prefill. A few of a block's queries score every key, and the pages
// that hold most of their attention are then visited by all of its queries, one head at a time.
#include <numeric>

#include "attention/passes.h"

namespace headstart {
namespace {

// One tile on most processors. The estimate then costs about 6% of dense attention.
constexpr int kSampledQueries = 6;
// With fewer queries than this in a block, it would cost as much as it saves.
constexpr size_t kMinQueries = 3 * kSampledQueries;

class BlockPass {
 public:
  BlockPass(const LayerStep& step, const LayerPages& pages, int max_pages, Arena& arena)
      : step_(step),
        pages_(pages),
        score_stride_(padded_stride(max_pages * kPageTokens * sizeof(float)) / sizeof(float)),
        encoded_(arena.take<byte>(kPageTokens * step.query_stride())),
        scores_(arena.take<float>(kSampledQueries * score_stride_)),
        sums_(arena.take<float>(max_pages)),
        shares_(arena.take<float>(max_pages)),
        totals_(arena.take<float>(kPageTokens * step.partial_stride())),
        latest_(arena.take<float>(kPageTokens * step.partial_stride())),
        chosen_(arena.take<int>(max_pages)) {}

  // All of `block` lies in one page.
  void run(Queries block, int head) const {
    for (const Query& query : block) {
      step_.prefetch_queries(query, head, 1), step_.prefetch_out(query, head, 1);
    }
    const int seen = divide_up(block[0].visible, kPageTokens);
    int count = seen;
    std::iota(chosen_, chosen_ + seen, 0);
    if (block.size() >= kMinQueries && seen > 3) {
      estimate(block, head, seen);
      count = choose(seen);
    }
    attend(block, head, count);
  }

 private:
  const byte* page(Queries block, int head, int index) const {
    return pages_.of(block[0].sequence, index, head / step_.shape.group());
  }

  // Computes each page's share of the sampled queries' attention.
  void estimate(Queries block, int head, int seen) const {
    const Kernels& kernels = step_.runtime.kernels;
    auto sampled = [&](int i) { return block[(2 * i + 1) * block.size() / (2 * kSampledQueries)]; };
    for (int i = 0; i < kSampledQueries; ++i) {
      step_.encode_query(sampled(i), head, totals_, encoded_ + i * step_.query_stride());
    }
    for (int index = 0; index < seen; ++index) {
      step_.score(encoded_, kSampledQueries, page(block, head, index),
                  scores_ + index * kPageTokens, score_stride_);
    }
    std::fill_n(shares_, seen, 0.0f);
    PrefetchQueue none;
    for (int i = 0; i < kSampledQueries; ++i) {
      float* row = scores_ + i * score_stride_;
      const int keys = seen * kPageTokens;
      std::fill(row + sampled(i).visible, row + keys, kMasked);
      kernels.sum_weights(row, keys, kernels.largest(row, keys, none), 1, sums_);
      const float total = std::accumulate(sums_, sums_ + seen, 0.0f) * kSampledQueries;
      if (!(total > 0)) continue;  // NaN, which would break the sort
      for (int index = 0; index < seen; ++index) shares_[index] += sums_[index] / total;
    }
  }

  // The first page and the last two always count. Leaves the pages ascending.
  int choose(int seen) const {
    int *first = chosen_ + 1, *end = chosen_ + seen - 2;
    std::sort(first, end, [&](int a, int b) { return shares_[a] > shares_[b]; });
    float spare = 1 - step_.shape.policy.coverage;
    while (end > first && shares_[end[-1]] < spare) spare -= shares_[*--end];
    std::sort(first, end);
    *end++ = seen - 2, *end++ = seen - 1;
    return end - chosen_;
  }

  // The chosen pages, concatenated, are attended to as one shorter sequence.
  void attend(Queries block, int head, int count) const {
    const int rows = block.size(), depth = step_.layout.depth;
    const size_t stride = step_.partial_stride();
    int visible[kPageTokens];
    for (int row = 0; row < rows; ++row) {
      step_.encode_query(block[row], head, totals_, encoded_ + row * step_.query_stride());
      visible[row] = (count - 1) * kPageTokens + (block[row].visible - 1) % kPageTokens + 1;
    }
    auto chosen_page = [&](int i) { return page(block, head, chosen_[std::min(i, count - 1)]); };
    for (int first = 0; first < count; first += kSegmentPages) {
      Segment work{.queries = encoded_,
                   .query_stride = step_.query_stride(),
                   .query_count = rows,
                   .visible = visible,
                   .window = step_.scoring.window,
                   .cap = step_.base_2_cap(),
                   .first_key = first * kPageTokens,
                   .pages = {},
                   .next_pages = {},
                   .depth = depth,
                   .partials = first ? latest_ : totals_};
      for (int i = 0; i < kSegmentPages; ++i) {
        work.pages[i] = chosen_page(first + i);
        work.next_pages[i] = chosen_page(first + kSegmentPages + i);
      }
      step_.attend(work);
      if (first) step_.runtime.kernels.fold(totals_, latest_, rows, depth);
    }
    for (int row = 0; row < rows; ++row) step_.finish(block[row], head, totals_ + row * stride);
  }

  const LayerStep& step_;
  const LayerPages& pages_;
  size_t score_stride_;
  byte* encoded_;
  float *scores_, *sums_, *shares_, *totals_, *latest_;
  int* chosen_;
};

}  // namespace

void attend_by_blocks(const LayerStep& step, const LayerPages& pages, Queries queries) {
  const int max_pages = divide_up(max_visible(queries), kPageTokens);
  const auto workers = Arena::for_workers(
      step.runtime, [&](Arena& arena) { return BlockPass(step, pages, max_pages, arena); });
  std::vector<Queries> blocks;
  while (!queries.empty()) {
    blocks.push_back(take_run(queries, [](const Query& a, const Query& b) {
      return same_sequence(a, b) && (a.visible - 1) / kPageTokens == (b.visible - 1) / kPageTokens;
    }));
  }
  const int count = blocks.size();
  step.runtime.pool.run(count * step.shape.heads, [&](int task, int worker) {
    workers[worker].run(blocks[task % count], task / count);
  });
}

}  // namespace headstart
