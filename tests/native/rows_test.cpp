#include <cstring>

#include "support.h"

namespace headstart::test {
namespace {

double decode_half(uint16_t bits, Dtype dtype) {
  const int fraction_bits = dtype == Dtype::kFp16 ? 10 : 7, bias = dtype == Dtype::kFp16 ? 15 : 127;
  const int exponent = (bits & 0x7fff) >> fraction_bits, one = 1 << fraction_bits;
  const double magnitude =
      std::ldexp(bits % one + (exponent ? one : 0), std::max(exponent, 1) - bias - fraction_bits);
  return bits >> 15 ? -magnitude : magnitude;
}

void expect_zero_padding(const float* row, int width) {
  for (int i = width; i % kBlock; ++i) expect(row[i] == 0, "the padding is not zero");
}

// Every finite 16-bit value is read exactly, and every float is stored as the nearest of them.
void test_halves(const Kernels& kernels, Dtype dtype) {
  const int finite = dtype == Dtype::kFp16 ? 0x7c00 : 0x7f80;
  for (int sign : {0, 0x8000}) {
    std::vector<byte> file(1 + 2 * (finite - 1));  // unaligned, and ending within a vector
    for (int i = 1; i < finite; ++i) {
      const uint16_t bits = sign | i;
      std::memcpy(&file[2 * i - 1], &bits, 2);
    }
    const OwnedRows out(1, finite - 1);
    kernels.widen(&file[1], dtype, out.width, out[0]);
    for (int i = 1; i < finite; ++i) {
      expect_near(out[0][i - 1], decode_half(sign | i, dtype), 0, "widen");
    }
    expect_zero_padding(out[0], out.width);

    for (double share : {0.0, 0.25, 0.5, 0.75}) {
      Floats between(finite);
      for (int i = 0; i + 1 < finite; ++i) {
        between[i] =
            std::lerp(decode_half(sign | i, dtype), decode_half(sign | (i + 1), dtype), share);
      }
      std::vector<uint16_t> panel(finite * kPanel);
      kernels.matrices[static_cast<int>(dtype)].store_column(
          between.data(), finite, reinterpret_cast<byte*>(panel.data()), nullptr, 0);
      for (int i = 1; i + 1 < finite; ++i) {
        const int nearest = i + (share > 0.5 || (share == 0.5 && i % 2));
        expect_near(panel[i * kPanel], sign | nearest, 0, "narrow");
      }
    }
  }
}

void test_norm(const Kernels& kernels, int width, bool centered, float magnitude) {
  Table table = gaussian(3, width);
  for (float& x : table[0]) x = (x + 3) * magnitude;
  const OwnedRows in(table), out(1, width);
  kernels.normalize(in[0], width, {in[1], centered ? in[2] : nullptr, 1e-5f, centered}, out[0]);

  double mean = 0, variance = 0;
  for (double x : table[0]) mean += centered ? x / width : 0;
  for (double x : table[0]) variance += (x - mean) * (x - mean) / width;
  for (int i = 0; i < width; ++i) {
    const double exact = (in[0][i] - mean) / std::sqrt(variance + 1e-5) * in[1][i];
    expect_near(out[0][i], exact + (centered ? in[2][i] : 0), 1e-5, "norm");
  }
  expect_zero_padding(out[0], width);
}

void test_rotation(const Kernels& kernels, int width, int pairs) {
  const OwnedRows in(gaussian(2, width)), out(1, width);
  const float *x = in[0], *cos = in[1], *sin = cos + pairs;
  kernels.load_head(x, width, cos, pairs, 0.3f, out[0]);
  for (int i = 0; i < width; ++i) {
    const int j = i - pairs;
    const double exact = i < pairs   ? double(x[i]) * cos[i] - double(x[i + pairs]) * sin[i]
                         : j < pairs ? double(x[i]) * cos[j] + double(x[j]) * sin[j]
                                     : x[i];
    expect_near(out[0][i], exact * 0.3, 1e-6, "rotation");
  }
  expect_zero_padding(out[0], width);
}

}  // namespace

void test_rows(const Subject& subject) {
  const Kernels& kernels = kernels_for(subject.isa);
  if (subject.rounding() > 0) return test_halves(kernels, subject.dtype);
  for (int width : {1, 7, 63, 64, 65, 200, 576}) {
    for (float magnitude : {0.0f, 1e-12f, 1.0f, 1e12f}) {
      test_norm(kernels, width, false, magnitude);
      test_norm(kernels, width, true, magnitude);
    }
    for (int pairs : {0, width / 4, width / 2}) test_rotation(kernels, width, pairs);
  }
}

}  // namespace headstart::test
