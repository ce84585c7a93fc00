// Dense attention: divides the queries into blocks and the keys into segments, over the threads.
#include <cmath>
#include <tuple>
#include <utility>

#include "attention/passes.h"

namespace headstart {
namespace {

// Rows (queries x heads) that share one pass over a segment. With 48, keys and values come from
// beyond the second-level cache once in eight tiles. Blocks shrink where threads would be idle.
constexpr int kBlockRows = 48, kSmallBlockRows = 12;

// Threads divide a sequence's queries before its heads, so that each attends for the rows that it
// computed in the matrices. Every part reads all the keys, so there is at most one for so many.
constexpr int kMinPartQueries = 192;

// With fewer blocks for each thread than this, as in decoding, each segment becomes a task.
constexpr int kBlocksPerThread = 4;
// That keeps every segment's partials, so past this many, one block for each thread is enough.
constexpr size_t kMaxPartialRows = 1 << 15;

// Neighbouring queries of one sequence, with some or all of the query heads of one KV head.
struct QueryBlock {
  Queries queries;
  int kv_head, first_head, heads;
  int first_segment, end_segment;  // those that any of its queries sees
  size_t first_partial;            // used when its segments are separate tasks

  int sequence() const { return queries[0].sequence; }
  int rows() const { return static_cast<int>(queries.size()) * heads; }
  const Query& query_of(int row) const { return queries[row / heads]; }
  int head_of(int row) const { return first_head + row % heads; }
};

struct SegmentTask {
  int block, segment;
};

class DensePass {
 public:
  DensePass(const LayerStep& step, const LayerPages& pages, float* log_totals)
      : step_(step), pages_(pages), log_totals_(log_totals) {}

  // Every way of dividing the work folds the same partials in the same order.
  void attend(Queries queries) {
    const int threads = runtime_.pool.size(), wanted = kBlocksPerThread * threads;
    const int all_rows = static_cast<int>(queries.size()) * step_.shape.heads;
    const int fewest = step_.unit() ? step_.unit()->tile_rows : kSmallBlockRows;
    const int rows = std::clamp(all_rows / wanted / fewest * fewest, fewest, kBlockRows);
    const int block_queries = std::max(1, rows / group_);
    plan_blocks(queries, block_queries, group_);
    if (const int parts = threads / segments_; parts > 1) {
      plan_blocks(queries, block_queries, divide_up(group_, parts));
    }
    if (std::ssize(blocks_) >= (partial_rows_ > kMaxPartialRows ? threads : wanted)) {
      attend_by_block();
    } else {
      attend_by_segment();
    }
  }

 private:
  void plan_blocks(Queries queries, int block_queries, int block_heads) {
    blocks_.clear(), segments_ = 0, partial_rows_ = 0;
    while (!queries.empty()) {
      const Queries run = take_run(queries, same_sequence);
      const int size = static_cast<int>(run.size());
      const int parts = std::clamp(size / kMinPartQueries, 1, runtime_.pool.size());
      const int part = round_up(divide_up(size, parts), block_queries);
      for (int first = 0; first < size; first += part) {
        add_part(run.subspan(first, std::min(part, size - first)), block_queries, block_heads);
      }
    }
  }

  void add_part(Queries part, int block_queries, int block_heads) {
    for (int kv_head = 0; kv_head < step_.shape.kv_heads; ++kv_head) {
      for (size_t first = 0; first < part.size(); first += block_queries) {
        add_blocks(part.subspan(first, std::min<size_t>(block_queries, part.size() - first)),
                   kv_head, block_heads);
      }
    }
  }

  void add_blocks(Queries queries, int kv_head, int block_heads) {
    const int from = std::max(0, queries.front().visible - step_.scoring.window) / kSegmentTokens;
    const int to = divide_up(queries.back().visible, kSegmentTokens);
    for (int head = 0; head < group_; head += block_heads) {
      blocks_.push_back({queries, kv_head, kv_head * group_ + head,
                         std::min(block_heads, group_ - head), from, to, partial_rows_});
      segments_ += to - from, partial_rows_ += size_t(to - from) * blocks_.back().rows();
    }
  }

  void attend_by_block() {
    reserve_queries(runtime_.pool.size());
    const size_t room = max_rows_ * partial_stride_;
    const auto partials = runtime_.partials.reserve_each<float>(runtime_.pool.size(), 2 * room);
    const int blocks = static_cast<int>(blocks_.size());
    runtime_.pool.run(blocks, [&](int task, int worker) {
      const QueryBlock& block = blocks_[task];
      float *totals = partials[worker], *latest = totals + room;
      encode_queries(block, worker, totals);
      const int following = std::min(task + 1, blocks - 1);
      for (int segment = block.first_segment; segment < block.end_segment; ++segment) {
        const SegmentTask next = segment + 1 < block.end_segment
                                     ? SegmentTask{task, segment + 1}
                                     : SegmentTask{following, blocks_[following].first_segment};
        if (next.block != task) prefetch_ends(block, blocks_[following]);
        const bool first = segment == block.first_segment;
        attend_segment({task, segment}, next, worker, first ? totals : latest);
        if (!first) fold_segment(block, segment, latest, totals);
      }
      finish(block, totals);
    });
  }

  void attend_by_segment() {
    std::vector<SegmentTask> tasks;
    const int blocks = static_cast<int>(blocks_.size());
    for (int index = 0; index < blocks; ++index) {
      const QueryBlock& block = blocks_[index];
      for (int i = block.first_segment; i < block.end_segment; ++i) tasks.push_back({index, i});
    }
    // A page's heads lie side by side, so in this order each stream of reads runs on through them.
    std::ranges::sort(tasks, {}, [&](SegmentTask task) {
      return std::tuple(blocks_[task.block].sequence(), task.segment, task.block);
    });
    float* partials = runtime_.partials.reserve<float>(partial_rows_ * partial_stride_);
    auto partials_of = [&](const QueryBlock& block, int segment) {
      const int rows_before = (segment - block.first_segment) * block.rows();
      return partials + (block.first_partial + rows_before) * partial_stride_;
    };
    reserve_queries(blocks);
    runtime_.for_each_row(blocks, depth_, [&](int index, float* spare) {
      encode_queries(blocks_[index], index, spare);
    });
    runtime_.pool.run(static_cast<int>(tasks.size()), [&](int index, int) {
      const SegmentTask task = tasks[index];
      attend_segment(task, tasks[std::min<size_t>(index + 1, tasks.size() - 1)], task.block,
                     partials_of(blocks_[task.block], task.segment));
    });
    runtime_.for_each_row(blocks, 0, [&](int index, float*) {
      const QueryBlock& block = blocks_[index];
      float* totals = partials_of(block, block.first_segment);
      for (int segment = block.first_segment + 1; segment < block.end_segment; ++segment) {
        fold_segment(block, segment, partials_of(block, segment), totals);
      }
      finish(block, totals);
    });
  }

  // Where one block's results go, and the next one's queries.
  void prefetch_ends(const QueryBlock& block, const QueryBlock& next) const {
    for (const Query& query : block.queries)
      step_.prefetch_out(query, block.first_head, block.heads);
    for (const Query& query : next.queries)
      step_.prefetch_queries(query, next.first_head, next.heads);
  }

  // Each slot holds the encoded queries of one block.
  void reserve_queries(int slots) {
    const int rows_read = max_rows_ + (step_.unit() ? step_.unit()->tile_rows : 0);
    queries_ = runtime_.encoded_rows.reserve_each<byte>(slots, rows_read * query_stride_);
    visible_ = runtime_.visible.reserve_each<int>(slots, max_rows_);
  }

  void encode_queries(const QueryBlock& block, int slot, float* spare) const {
    for (int row = 0; row < block.rows(); ++row) {
      const Query& query = block.query_of(row);
      step_.encode_query(query, block.head_of(row), spare, queries_[slot] + row * query_stride_);
      visible_[slot][row] = query.visible;
    }
  }

  // `next` is this thread's likely next task, whose pages are prefetched.
  void attend_segment(SegmentTask task, SegmentTask next, int slot, float* partials) const {
    const QueryBlock& block = blocks_[task.block];
    const int segment = task.segment;
    const int first = first_row_seeing(block, segment);
    Segment work{
        .queries = queries_[slot] + first * query_stride_,
        .query_stride = query_stride_,
        .query_count = block.rows() - first,
        .visible = visible_[slot] + first,
        .window = step_.scoring.window,
        .cap = step_.base_2_cap(),
        .first_key = segment * kSegmentTokens,
        .pages = {},
        .next_pages = {},
        .depth = depth_,
        .partials = partials + first * partial_stride_,
    };
    find_pages(block, segment, work.pages);
    find_pages(blocks_[next.block], next.segment, work.next_pages);
    thread_local const byte* prefetched = nullptr;  // the first page, by this thread's last task
    if (std::exchange(prefetched, work.next_pages[0]) != work.pages[0]) read_pages(work.pages);
    step_.attend(work);
  }

  // Loads pages that no task has prefetched side by side, so that their cache misses overlap. The
  // kernel takes one page at a time, and would wait twice as long.
  void read_pages(const byte* const (&pages)[kSegmentPages]) const {
    constexpr size_t kMaxBytes = 32 << 10;  // of each, so that they stay in the second-level cache
    for (size_t at = 0; at < std::min(step_.layout.panels.end, kMaxBytes); at += 64) {
      for (const volatile byte* page : pages) static_cast<void>(byte(page[at]));
    }
  }

  // Past the last page that the block sees, that page is repeated.
  void find_pages(const QueryBlock& block, int segment, const byte* (&pages)[kSegmentPages]) const {
    const int last = (block.queries.back().visible - 1) / kPageTokens;
    for (int i = 0; i < kSegmentPages; ++i) {
      pages[i] =
          pages_.of(block.sequence(), std::min(segment * kSegmentPages + i, last), block.kv_head);
    }
  }

  void fold_segment(const QueryBlock& block, int segment, const float* partials,
                    float* totals) const {
    const int first = first_row_seeing(block, segment);
    runtime_.kernels.fold(totals + first * partial_stride_, partials + first * partial_stride_,
                          block.rows() - first, depth_);
  }

  void finish(const QueryBlock& block, float* totals) const {
    for (int row = 0; row < block.rows(); ++row, totals += partial_stride_) {
      const Query& query = block.query_of(row);
      const int head = block.head_of(row);
      if (log_totals_) {
        log_totals_[query.out_row * step_.shape.heads + head] =
            totals[depth_ + kPartialMax] + std::log2(totals[depth_ + kPartialSum]);
      }
      step_.finish(query, head, totals);
    }
  }

  int first_row_seeing(const QueryBlock& block, int segment) const {
    int query = 0;
    while (block.queries[query].visible <= segment * kSegmentTokens) ++query;
    return query * block.heads;
  }

  const LayerStep& step_;
  const LayerPages& pages_;
  float* const log_totals_;

  Runtime& runtime_ = step_.runtime;
  const int depth_ = step_.layout.depth;
  const int group_ = step_.shape.group();
  const int max_rows_ = std::max(kBlockRows, group_);
  const size_t query_stride_ = step_.query_stride(), partial_stride_ = step_.partial_stride();
  std::vector<QueryBlock> blocks_;
  int segments_ = 0;  // of all the blocks
  size_t partial_rows_ = 0;
  WorkerArrays<byte> queries_;
  WorkerArrays<int> visible_;
};

}  // namespace

void attend_densely(const LayerStep& step, const LayerPages& pages, Queries queries,
                    float* log_totals) {
  DensePass(step, pages, log_totals).attend(queries);
}

}  // namespace headstart
