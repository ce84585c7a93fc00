// The store of keys and values, and the op that writes to it and attends over it.
#pragma once

#include <vector>

#include "batch.h"
#include "runtime.h"

namespace headstart {

struct AttentionShape {
  int layers, heads, kv_heads, head_size;
};

// Pages are laid out [page][layer][K/V head], so that one page is one range of bytes.
class PagedAttention {
 public:
  PagedAttention(Runtime& runtime, Dtype dtype, AttentionShape shape, int pages);

  static size_t page_bytes(const Runtime& runtime, Dtype dtype, AttentionShape shape);
  std::span<byte> memory() const { return {store_.data(), pages_ * page_bytes_}; }
  int query_width() const { return shape_.heads * shape_.head_size; }
  void copy_page(int source, int target);

  // Throws unless the batch stays within the store.
  void check(const Batch& batch) const;

  // Rotates and stores the keys and values in `qkv`, then attends causally for the ascending
  // `query_rows` of the batch, into consecutive rows of `out`. `turns` is empty without RoPE.
  void apply(const Batch& batch, int layer, const Rows& qkv, const Rows& turns, float scale,
             Batch::Ints query_rows, const Rows& out);

 private:
  class Pass;

  // Neighbouring queries of one sequence, with all the query heads of one K/V head.
  struct QueryBlock {
    int sequence, kv_head, first_query, queries;
    int segments;          // that its last query sees
    size_t first_partial;  // used when its segments are separate tasks
  };
  struct SegmentTask {
    int block, segment;
  };

  byte* head_page(int page, int layer, int kv_head) const {
    return store_.data() + page * page_bytes_ + (layer * shape_.kv_heads + kv_head) * head_bytes_;
  }

  Runtime& runtime_;
  const Format& format_;
  AttentionShape shape_;
  int pages_, depth_;
  size_t head_bytes_, page_bytes_;
  Mapping store_;
  std::vector<QueryBlock> blocks_;  // members only so that a step allocates nothing
  std::vector<SegmentTask> segment_tasks_;
  Scratch visible_;
};

}  // namespace headstart
