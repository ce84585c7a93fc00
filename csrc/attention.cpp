#include "attention.h"

#include <cstring>
#include <numbers>
#include <tuple>

namespace headstart {
namespace {

// Rows (queries x heads) that share one pass over a segment. With 48, keys and values come from
// beyond the second-level cache once in eight tiles, and a 512-token chunk still makes many tasks.
constexpr int kBlockRows = 48;

// With fewer blocks for each thread than this, as in decoding, each segment becomes a task.
constexpr int kBlocksPerThread = 4;

}  // namespace

// One layer's attention for one batch.
class PagedAttention::Pass {
 public:
  Pass(PagedAttention& owner, const Batch& batch, int layer, const Rows& qkv, const Rows& turns,
       Scoring scoring, Batch::Ints query_rows, const Rows& out)
      : owner_(owner),
        batch_(batch),
        layer_(owner.layers_[layer]),
        qkv_(qkv),
        turns_(turns),
        query_scale_(scoring.scale * std::numbers::log2e_v<float>),
        window_(scoring.window),
        query_rows_(query_rows),
        out_(out) {}

  void store_tokens() const {
    runtime_.for_each_row(batch_.size(), 2 * depth_, [&](int row, float* spare) {
      const int page = batch_.slots[row] / kPageTokens, slot = batch_.slots[row] % kPageTokens;
      float *key = spare, *value = spare + depth_;
      for (int kv_head = 0; kv_head < shape_.kv_heads; ++kv_head) {
        load_head(row, shape_.heads + kv_head, true, 1, key);
        load_head(row, shape_.heads + shape_.kv_heads + kv_head, false, 1, value);
        format_.store_token(key, value, depth_, head_page(page, kv_head), slot);
      }
    });
  }

  // Both ways of dividing the work fold the same partials in the same order.
  void attend() {
    const size_t partial_rows = plan_blocks();
    const int threads = runtime_.pool.size();
    queries_ = runtime_.encoded_rows.reserve<byte>(threads * most_rows_ * query_stride_);
    visible_ = owner_.visible_.reserve<int>(threads * round_up(most_rows_, 32));
    if (std::ssize(owner_.blocks_) >= kBlocksPerThread * threads) {
      attend_by_block();
    } else {
      attend_by_segment(partial_rows);
    }
  }

 private:
  // Returns how many partials all the blocks' segments make.
  size_t plan_blocks() const {
    owner_.blocks_.clear();
    size_t partial_rows = 0;
    const int total = static_cast<int>(query_rows_.size());
    for (int sequence = 0, begin = 0, end = 0; begin < total; ++sequence, begin = end) {
      while (end < total && query_rows_[end] < batch_.row_starts[sequence + 1]) ++end;
      for (int kv_head = 0; kv_head < shape_.kv_heads; ++kv_head) {
        for (int first = begin; first < end; first += block_queries_) {
          const int queries = std::min(block_queries_, end - first);
          const int from = std::max(0, keys_seen(sequence, first) - window_) / kSegmentTokens;
          const int to = divide_up(keys_seen(sequence, first + queries - 1), kSegmentTokens);
          owner_.blocks_.push_back({sequence, kv_head, first, queries, from, to, partial_rows});
          partial_rows += size_t(to - from) * queries * group_;
        }
      }
    }
    return partial_rows;
  }

  void attend_by_block() const {
    const size_t room = most_rows_ * partial_stride_;
    float* partials = runtime_.partials.reserve<float>(runtime_.pool.size() * 2 * room);
    const int blocks = static_cast<int>(owner_.blocks_.size());
    runtime_.pool.run(blocks, [&](int task, int worker) {
      const QueryBlock& block = owner_.blocks_[task];
      float *totals = partials + worker * 2 * room, *latest = totals + room;
      encode_queries(block, worker, totals);
      const int following = std::min(task + 1, blocks - 1);
      for (int segment = block.first_segment; segment < block.end_segment; ++segment) {
        const SegmentTask next =
            segment + 1 < block.end_segment
                ? SegmentTask{task, segment + 1}
                : SegmentTask{following, owner_.blocks_[following].first_segment};
        const bool first = segment == block.first_segment;
        attend_segment({task, segment}, next, worker, first ? totals : latest);
        if (!first) fold_segment(block, segment, latest, totals);
      }
      finish(block, totals);
    });
  }

  void attend_by_segment(size_t partial_rows) const {
    std::vector<SegmentTask>& tasks = owner_.segment_tasks_;
    const int blocks = static_cast<int>(owner_.blocks_.size());
    tasks.clear();
    for (int index = 0; index < blocks; ++index) {
      const QueryBlock& block = owner_.blocks_[index];
      for (int i = block.first_segment; i < block.end_segment; ++i) tasks.push_back({index, i});
    }
    // A page's heads lie side by side, so in this order each stream of reads runs on through them.
    std::ranges::sort(tasks, {}, [&](SegmentTask task) {
      return std::tuple(owner_.blocks_[task.block].sequence, task.segment, task.block);
    });
    float* partials = runtime_.partials.reserve<float>(partial_rows * partial_stride_);
    auto partials_of = [&](const QueryBlock& block, int segment) {
      const int rows_before = (segment - block.first_segment) * block.queries * group_;
      return partials + (block.first_partial + rows_before) * partial_stride_;
    };
    runtime_.pool.run(static_cast<int>(tasks.size()), [&](int task, int worker) {
      const QueryBlock& block = owner_.blocks_[tasks[task].block];
      float* own = partials_of(block, tasks[task].segment);
      encode_queries(block, worker, own);
      attend_segment(tasks[task], tasks[std::min<size_t>(task + 1, tasks.size() - 1)], worker, own);
    });
    runtime_.for_each_row(blocks, 0, [&](int index, float*) {
      const QueryBlock& block = owner_.blocks_[index];
      float* totals = partials_of(block, block.first_segment);
      for (int segment = block.first_segment + 1; segment < block.end_segment; ++segment) {
        fold_segment(block, segment, partials_of(block, segment), totals);
      }
      finish(block, totals);
    });
  }

  void encode_queries(const QueryBlock& block, int worker, float* spare) const {
    for (int row = 0; row < block.queries * group_; ++row) {
      const int query = block.first_query + row / group_;
      load_head(query_rows_[query], block.kv_head * group_ + row % group_, true, query_scale_,
                spare);
      format_.encode(spare, depth_, queries_of(worker) + row * query_stride_);
      visible_of(worker)[row] = keys_seen(block.sequence, query);
    }
  }

  // `next` is what this thread is likely to do afterwards.
  void attend_segment(SegmentTask task, SegmentTask next, int worker, float* partials) const {
    const QueryBlock& block = owner_.blocks_[task.block];
    const int segment = task.segment;
    const int first = first_row_seeing(block, segment);
    Segment work{
        .queries = queries_of(worker) + first * query_stride_,
        .query_stride = query_stride_,
        .query_count = block.queries * group_ - first,
        .visible = visible_of(worker) + first,
        .window = window_,
        .first_key = segment * kSegmentTokens,
        .pages = {},
        .next_pages = {},
        .depth = depth_,
        .partials = partials + first * partial_stride_,
    };
    find_pages(block, segment, work.pages);
    find_pages(owner_.blocks_[next.block], next.segment, work.next_pages);
    format_.attend(work);
  }

  // Beyond the sequence's end, its last page repeats.
  void find_pages(const QueryBlock& block, int segment, const byte* (&pages)[kSegmentPages]) const {
    const int32_t* table = &batch_.pages[batch_.page_starts[block.sequence]];
    const int last = (batch_.lengths[block.sequence] - 1) / kPageTokens;
    for (int i = 0; i < kSegmentPages; ++i) {
      const int page = table[std::min(segment * kSegmentPages + i, last)];
      pages[i] = head_page(page, block.kv_head);
    }
  }

  void fold_segment(const QueryBlock& block, int segment, const float* partials,
                    float* totals) const {
    for (int row = first_row_seeing(block, segment); row < block.queries * group_; ++row) {
      runtime_.kernels.fold(totals + row * partial_stride_, partials + row * partial_stride_,
                            depth_);
    }
  }

  void finish(const QueryBlock& block, float* totals) const {
    for (int row = 0; row < block.queries * group_; ++row, totals += partial_stride_) {
      format_.finish_attention(totals, depth_);
      const int head = block.kv_head * group_ + row % group_;
      std::memcpy(out_[block.first_query + row / group_] + head * shape_.head_size, totals,
                  shape_.head_size * sizeof(float));
    }
  }

  void load_head(int row, int head, bool rotate, float scale, float* out) const {
    const int pairs = rotate ? turns_.width / 2 : 0;
    runtime_.kernels.load_head(qkv_[row] + head * shape_.head_size, shape_.head_size,
                               pairs ? turns_[row] : nullptr, pairs, scale, out);
  }

  int keys_seen(int sequence, int query) const {
    return batch_.lengths[sequence] - (batch_.row_starts[sequence + 1] - 1 - query_rows_[query]);
  }

  int first_row_seeing(const QueryBlock& block, int segment) const {
    int query = 0;
    while (keys_seen(block.sequence, block.first_query + query) <= segment * kSegmentTokens) {
      ++query;
    }
    return query * group_;
  }

  byte* head_page(int page, int kv_head) const {
    return owner_.page_at(page) + layer_.offset + kv_head * layer_.head_bytes;
  }
  byte* queries_of(int worker) const { return queries_ + worker * most_rows_ * query_stride_; }
  int* visible_of(int worker) const { return visible_ + worker * round_up(most_rows_, 32); }

  PagedAttention& owner_;
  const Batch& batch_;
  const Layer& layer_;
  const Rows qkv_, turns_;
  const float query_scale_;
  const int window_;
  const Batch::Ints query_rows_;
  const Rows out_;

  Runtime& runtime_ = owner_.runtime_;
  const Format& format_ = layer_.format;
  const AttentionShape& shape_ = owner_.shape_;
  const int depth_ = owner_.depth_;
  const int group_ = shape_.heads / shape_.kv_heads;
  const int block_queries_ = std::max(1, kBlockRows / group_);
  const int most_rows_ = block_queries_ * group_;
  const size_t query_stride_ = round_up<size_t>(format_.encoded_bytes(depth_), 64);
  const size_t partial_stride_ = depth_ + kPartialExtra;
  byte* queries_ = nullptr;
  int* visible_ = nullptr;
};

size_t PagedAttention::page_bytes(const Runtime& runtime, const AttentionShape& shape) {
  require(!shape.dtypes.empty() && shape.heads > 0 && shape.kv_heads > 0 && shape.head_size > 0 &&
              shape.heads % shape.kv_heads == 0,
          "the heads do not form whole groups");
  size_t bytes = 0;
  for (Dtype dtype : shape.dtypes) {
    bytes += runtime.format(dtype).page_bytes(round_up(shape.head_size, kBlock)) * shape.kv_heads;
  }
  return bytes;
}

PagedAttention::PagedAttention(Runtime& runtime, const AttentionShape& shape, int pages)
    : runtime_(runtime),
      shape_(shape),
      pages_(pages),
      depth_(round_up(shape.head_size, kBlock)),
      page_bytes_(page_bytes(runtime, shape)),
      store_(pages * page_bytes_) {
  size_t offset = 0;
  for (Dtype dtype : shape.dtypes) {
    const Format& format = runtime.format(dtype);
    layers_.push_back({format, offset, format.page_bytes(depth_)});
    offset += shape.kv_heads * layers_.back().head_bytes;
  }
}

void PagedAttention::check(const Batch& batch) const {
  const size_t sequences = batch.lengths.size();
  require(batch.row_starts.size() == sequences + 1 && batch.page_starts.size() == sequences + 1 &&
              batch.row_starts[0] == 0 && batch.row_starts.back() == batch.size() &&
              batch.page_starts[0] == 0 && batch.page_starts.back() == std::ssize(batch.pages),
          "the batch's arrays disagree in size");
  for (size_t i = 0; i < sequences; ++i) {
    const int rows = batch.row_starts[i + 1] - batch.row_starts[i];
    require(rows > 0 && rows <= batch.lengths[i] &&
                divide_up(batch.lengths[i], kPageTokens) <=
                    batch.page_starts[i + 1] - batch.page_starts[i],
            "a sequence does not fit its pages");
  }
  for (int page : batch.pages) require(page >= 0 && page < pages_, "a page is out of range");
  for (int slot : batch.slots) {
    require(slot >= 0 && slot / kPageTokens < pages_, "a slot is out of range");
  }
}

void PagedAttention::apply(const Batch& batch, int layer, const Rows& qkv, const Rows& turns,
                           Scoring scoring, Batch::Ints query_rows, const Rows& out) {
  require(layer >= 0 && layer < std::ssize(layers_) && scoring.window > 0 &&
              qkv.count == batch.size() &&
              qkv.width == (shape_.heads + 2 * shape_.kv_heads) * shape_.head_size &&
              turns.width <= shape_.head_size && out.count == std::ssize(query_rows),
          "the rows do not fit the heads");
  Pass pass(*this, batch, layer, qkv, turns, scoring, query_rows, out);
  pass.store_tokens();
  pass.attend();
}

}  // namespace headstart
