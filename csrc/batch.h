// One step's input. headstart.backends.base.Batch documents the fields: `slots`, `row_starts` and
// `lengths` are its slot_mapping, query_start_loc and seq_lens.
#pragma once

#include <cstdint>
#include <span>

namespace headstart {

struct Batch {
  using Ints = std::span<const int32_t>;
  Ints tokens, positions, slots;
  Ints row_starts, lengths, page_starts, pages;
  Ints output_rows;
  // For each token: kDense, kByBlocks for sparse prefill, or its KV budget, which is how many
  // tokens it attends to or, with eviction, stay cached afterwards. Empty if all tokens are dense.
  Ints keep = {};
  static constexpr int kDense = 0, kByBlocks = -1;

  int keep_of(int row) const { return keep.empty() ? kDense : keep[row]; }
  int size() const { return static_cast<int>(tokens.size()); }
  int sequences() const { return static_cast<int>(lengths.size()); }
};

}  // namespace headstart
