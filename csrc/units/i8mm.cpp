// Arm's i8mm: one instruction multiplies 8 values of two rows by the same 8 of two columns.
//
// Panels hold 4 values of a column together, and rows lie apart, so a slice of each is first copied
// into pairs. It has run only in qemu, so nothing here is tuned.
#include <arm_neon.h>

#include "units/sums.h"

namespace headstart::i8mm {
namespace {

// A tile is 4 pairs of rows by 4 pairs of columns: 16 registers of sums.
constexpr int kPairs = 4, kTile = 2 * kPairs, kValues = 8;
constexpr int kSliceDepth = 256;  // 16 KB of a strip
constexpr int kPassRows = 12 * kTile;

using Slice = int8x16_t[kSliceDepth / kValues][kPairs];  // of 8 rows, or of 8 columns

const int8_t* as_signed(const byte* from) { return reinterpret_cast<const int8_t*>(from); }

// Weights are stored plus 128, which flipping the top bit takes off.
void pair_columns(const byte* first, int depth, Slice& to) {
  auto four_columns = [](const byte* from) {
    return vreinterpretq_s32_s8(veorq_s8(vld1q_s8(as_signed(from)), vdupq_n_s8(-128)));
  };
  for (int i = 0; i < depth / kValues; ++i, first += 2 * kStepBytes) {
    UNROLLED_FOR (int pair = 0; pair < kPairs; pair += 2) {
      const int32x4_t low = four_columns(first + 8 * pair);
      const int32x4_t high = four_columns(first + 8 * pair + kStepBytes);
      to[i][pair] = vreinterpretq_s8_s32(vzip1q_s32(low, high));
      to[i][pair + 1] = vreinterpretq_s8_s32(vzip2q_s32(low, high));
    }
  }
}

void pair_rows(const byte* first, size_t stride, int depth, Slice& to) {
  for (int i = 0; i < depth / kValues; ++i, first += kValues) {
    UNROLLED_FOR (int pair = 0; pair < kPairs; ++pair) {
      const int8_t* upper = as_signed(first + 2 * pair * stride);
      to[i][pair] = vcombine_s8(vld1_s8(upper), vld1_s8(upper + stride));
    }
  }
}

// A register's sums are two of one row, and then two of the next.
void add_tile(const Slice& rows, const Slice& columns, int depth, int32_t* out) {
  int32x4_t sums[kPairs][kPairs];
  auto place = [&](int r, int c) { return out + 2 * r * kStrip + 2 * c; };
  UNROLLED_FOR (int r = 0; r < kPairs; ++r) {
    UNROLLED_FOR (int c = 0; c < kPairs; ++c)
      sums[r][c] = vcombine_s32(vld1_s32(place(r, c)), vld1_s32(place(r, c) + kStrip));
  }
  for (int i = 0; i < depth / kValues; ++i) {
    UNROLLED_FOR (int r = 0; r < kPairs; ++r) {
      UNROLLED_FOR (int c = 0; c < kPairs; ++c)
        sums[r][c] = vmmlaq_s32(sums[r][c], rows[i][r], columns[i][c]);
    }
  }
  UNROLLED_FOR (int r = 0; r < kPairs; ++r) {
    UNROLLED_FOR (int c = 0; c < kPairs; ++c) {
      vst1_s32(place(r, c), vget_low_s32(sums[r][c]));
      vst1_s32(place(r, c) + kStrip, vget_high_s32(sums[r][c]));
    }
  }
}

// sums = `count` rows from `first` on, which are whole tiles, x the strip.
void multiply_rows(const Product& p, int first, int count, int32_t* sums) {
  __builtin_memset(sums, 0, count * kStrip * sizeof(int32_t));
  const byte* const values = p.rows + first * p.row_stride + Int8Products::kHeaderBytes;
  Slice columns[kStrip / kTile], rows;
  for (int k = 0; k < p.depth; k += kSliceDepth) {
    const int depth = least(kSliceDepth, p.depth - k);
    for (int c = 0; c < kStrip; c += kTile) {
      pair_columns(p.panels + column_offset(p.column + c, p.depth, 4) + k * kPanel, depth,
                   columns[c / kTile]);
    }
    for (int row = 0; row < count; row += kTile) {
      pair_rows(values + row * p.row_stride + k, p.row_stride, depth, rows);
      for (int c = 0; c < kStrip; c += kTile) {
        add_tile(rows, columns[c / kTile], depth, sums + row * kStrip + c);
      }
    }
  }
}

// The last rows may fill no whole tile, so theirs repeats earlier ones.
void multiply_int8(const Product& p) {
  alignas(64) int32_t sums[kPassRows * kStrip];
  for (int row = 0, count; row < p.row_count; row += count) {
    const int whole = greatest(kTile, least(kPassRows, p.row_count - row) / kTile * kTile);
    count = least(whole, p.row_count - row);
    multiply_rows(p, row + count - whole, whole, sums);
    finish_sums(p, row, count, sums + (whole - count) * kStrip);
  }
}

}  // namespace

extern constinit const MatrixUnit kUnit = {
    .name = "i8mm",
    .needs_trial = true,
    .tile_rows = kTile,
    .multiply = {multiply_int8},
    .attend = nullptr,
};

}  // namespace headstart::i8mm
