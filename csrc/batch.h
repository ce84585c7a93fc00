// One step's work, as plain integers. headstart.backends.base.Batch documents the fields.
#pragma once

#include <cstdint>
#include <span>

namespace headstart {

struct Batch {
  using Ints = std::span<const int32_t>;
  Ints tokens, positions, slots;
  Ints row_starts, lengths, page_starts, pages;
  Ints output_rows;
  // For each token, how it attends; or none, if all do so densely. A positive number is how many
  // tokens it keeps: to attend to or, where the policy evicts, to leave stored afterwards.
  Ints keep = {};
  static constexpr int kDense = 0, kByBlocks = -1;

  int keep_of(int row) const { return keep.empty() ? kDense : keep[row]; }
  int size() const { return static_cast<int>(tokens.size()); }
  int sequences() const { return static_cast<int>(lengths.size()); }
};

}  // namespace headstart
