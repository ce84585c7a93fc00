// Stands in for csrc/units/amx_tiles.h: the same instructions in plain C++, as Intel's manual
// defines them. They run on any processor, and the address sanitizer sees their accesses.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace headstart::amx {

using TileBytes = uint8_t[16][64];
static thread_local TileBytes tiles[8];
static thread_local bool is_configured = false;

static TileBytes& configured_tile(int number) {
  if (!is_configured) std::abort();  // as a processor would
  return tiles[number];
}

inline void configure_tiles() { is_configured = true; }

template <int Tile>
void zero_tile() {
  std::memset(configured_tile(Tile), 0, sizeof(TileBytes));
}

template <int Tile>
void load_tile(const void* from, size_t stride) {
  const char* at = static_cast<const char*>(from);
  for (size_t row = 0; row < 16; ++row)
    std::memcpy(configured_tile(Tile)[row], at + row * stride, 64);
}

template <int Tile>
void stream_tile(const void* from, size_t stride) {
  load_tile<Tile>(from, stride);
}

template <int Tile>
void store_tile(void* to, size_t stride) {
  char* at = static_cast<char*>(to);
  for (size_t row = 0; row < 16; ++row)
    std::memcpy(at + row * stride, configured_tile(Tile)[row], 64);
}

// It touches only the tiles, and the sanitizers would make it ten times slower.
template <class RowByte, class ColumnByte>
__attribute__((no_sanitize("address", "undefined"))) void add_tile_products(
    TileBytes& sums, const TileBytes& rows, const TileBytes& columns) {
  for (int row = 0; row < 16; ++row) {
    for (int at = 0; at < 64; at += 4) {
      uint32_t sum;
      std::memcpy(&sum, &sums[row][at], 4);
      for (int k = 0; k < 64; ++k)
        sum += RowByte(rows[row][k]) * ColumnByte(columns[k / 4][at + k % 4]);
      std::memcpy(&sums[row][at], &sum, 4);
    }
  }
}

template <bool SignedRows, int Sums, int Rows, int Columns>
void multiply_tiles() {
  static_assert(Sums != Rows && Sums != Columns && Rows != Columns);
  (SignedRows ? add_tile_products<int8_t, uint8_t>
              : add_tile_products<uint8_t, int8_t>)(configured_tile(Sums), configured_tile(Rows),
                                                    configured_tile(Columns));
}

}  // namespace headstart::amx
