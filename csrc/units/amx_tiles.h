// Intel's AMX instructions. There are eight tile registers, each set up as 16 rows of 64 bytes.
//
// These are assembly, since GCC 12's intrinsics take a register's number only as a literal, and do
// not declare the memory that they read.
#pragma once

#include <cstddef>
#include <cstdint>

namespace headstart::amx {

// Loading a configuration takes 100 ns, and checking it 10. It cannot be loaded just once, because
// another library may use this thread's tiles between two calls.
inline void configure_tiles() {
  struct alignas(64) Config {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  static constexpr Config kWanted = {
      1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  Config current;
  asm volatile("sttilecfg %0" : "=m"(current));
  if (__builtin_memcmp(&current, &kWanted, sizeof current) != 0) {
    asm volatile("ldtilecfg %0" : : "m"(kWanted));
  }
}

template <int Tile>
inline void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

template <int Tile>
inline void load_tile(const void* from, size_t stride) {
  asm volatile("tileloadd (%1,%2), %%tmm%c0" : : "i"(Tile), "r"(from), "r"(stride) : "memory");
}

// The same for data that should not displace what is in the first-level cache.
template <int Tile>
inline void stream_tile(const void* from, size_t stride) {
  asm volatile("tileloaddt1 (%1,%2), %%tmm%c0" : : "i"(Tile), "r"(from), "r"(stride) : "memory");
}

template <int Tile>
inline void store_tile(void* to, size_t stride) {
  asm volatile("tilestored %%tmm%c0, (%1,%2)" : : "i"(Tile), "r"(to), "r"(stride) : "memory");
}

// Sums += Rows x Columns. One of the two has signed bytes, and the other unsigned ones.
template <bool SignedRows, int Sums, int Rows, int Columns>
inline void multiply_tiles() {
  if constexpr (SignedRows) {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Rows), "i"(Columns));
  } else {
    asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Rows), "i"(Columns));
  }
}

}  // namespace headstart::amx
