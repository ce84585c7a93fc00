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

  int size() const { return static_cast<int>(tokens.size()); }
  int sequences() const { return static_cast<int>(lengths.size()); }
};

}  // namespace headstart
