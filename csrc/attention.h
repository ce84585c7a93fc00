// The store of keys and values, and the op that writes to it and attends over it.
#pragma once

#include <limits>
#include <vector>

#include "batch.h"
#include "runtime.h"

namespace headstart {

struct AttentionShape {
  int heads, kv_heads, head_size;
  std::vector<Dtype> dtypes;  // of each layer's keys and values
};

// How one layer's queries score the keys.
struct Scoring {
  float scale;
  int window = std::numeric_limits<int>::max();  // how many keys a query sees, its own included
};

// Pages are laid out [page][layer][K/V head], so that one page is one range of bytes.
class PagedAttention {
 public:
  PagedAttention(Runtime& runtime, const AttentionShape& shape, int pages);

  static size_t page_bytes(const Runtime& runtime, const AttentionShape& shape);
  std::span<byte> memory() const { return {store_.data(), pages_ * page_bytes_}; }
  int query_width() const { return shape_.heads * shape_.head_size; }

  // Throws unless the batch stays within the store.
  void check(const Batch& batch) const;

  // Rotates and stores the keys and values in `qkv`, then attends causally for the ascending
  // `query_rows` of the batch, into consecutive rows of `out`. `turns` is empty without RoPE.
  void apply(const Batch& batch, int layer, const Rows& qkv, const Rows& turns, Scoring scoring,
             Batch::Ints query_rows, const Rows& out);

 private:
  class Pass;

  // Neighbouring queries of one sequence, with all the query heads of one K/V head.
  struct QueryBlock {
    int sequence, kv_head, first_query, queries;
    int first_segment, end_segment;  // those that any of its queries sees
    size_t first_partial;            // used when its segments are separate tasks
  };
  struct SegmentTask {
    int block, segment;
  };

  struct Layer {
    const Format& format;
    size_t offset, head_bytes;  // within a page
  };

  byte* page_at(int page) const { return store_.data() + page * page_bytes_; }

  Runtime& runtime_;
  AttentionShape shape_;
  int pages_, depth_;
  size_t page_bytes_;
  std::vector<Layer> layers_;
  Mapping store_;
  std::vector<QueryBlock> blocks_;  // members only so that a step allocates nothing
  std::vector<SegmentTask> segment_tasks_;
  Scratch visible_;
};

}  // namespace headstart
