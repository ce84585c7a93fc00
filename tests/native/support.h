// What the kernel tests share. They are a program of their own, without Python, so that they can
// run cross-compiled, emulated and under sanitizers. tests/backends/test_kernels.py
// builds and runs them.
#pragma once

#include <bit>
#include <cmath>
#include <cstdio>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "linear.h"

namespace headstart::test {

using Floats = std::vector<float>;
using Table = std::vector<Floats>;

struct Subject {
  std::string isa;
  Dtype dtype;
  const MatrixUnit* unit = nullptr;

  bool quantized() const { return !is_float(dtype); }

  // The relative error of rounding one stored value.
  double rounding() const {
    return dtype == Dtype::kBf16 ? 0x1p-8 : dtype == Dtype::kFp16 ? 0x1p-11 : 0;
  }
};

void test_linear(const Subject&);
void test_int4(const std::string& isa);
void test_spans(const std::string& isa);
void test_lora(const Subject&);
void test_attention(const Subject&);
void test_bidirectional(const Subject&);
void test_experts(const Subject&);
void test_recurrent(const Subject&);
void test_rows(const Subject&);
void test_sampler(const std::string& isa);
void test_pool();
void test_threads(const std::string& isa);
void test_attention_on_unit(const Subject&);
void test_attention_on_many_threads(const Subject&);
void test_matrix_unit(const std::string& isa, const MatrixUnit&);

inline void expect(bool condition, const std::string& what) {
  if (!condition) throw std::runtime_error(what);
}

inline void expect_near(double got, double exact, double tolerance, const std::string& what) {
  if (std::abs(got - exact) <= tolerance) return;  // never true of NaN
  char figures[96];
  std::snprintf(figures, sizeof figures, ": %.9g is not %.9g +- %.3g", got, exact, tolerance);
  throw std::runtime_error(what + figures);
}

// Each test starts it afresh, so that its inputs do not depend on which tests ran before.
inline std::mt19937 generator;

inline Table gaussian(int rows, int width, float deviation = 1) {
  std::normal_distribution<float> normal(0, deviation);
  Table table(rows, Floats(width));
  for (Floats& row : table) std::ranges::generate(row, [&] { return normal(generator); });
  return table;
}

// The row that the kernels' rotation turns into `rotated`, for aiming at their integer limits.
inline Floats unrotate(const Floats& rotated) {
  Floats row(rotated.size());
  for (unsigned i = 0; i < row.size(); ++i) {
    double sum = 0;
    for (unsigned j = 0; j < kBlock; ++j) {
      sum += (std::popcount(i % kBlock & j) % 2 ? -1 : 1) * rotated[i / kBlock * kBlock + j];
    }
    row[i] = static_cast<float>(sum / 8);
  }
  return row;
}

// Rows whose padding holds NaN, which no kernel may let through.
struct OwnedRows : Rows {
  OwnedRows(int count, int width) {
    static_cast<Rows&>(*this) = Rows::in(memory, count, width);
    std::fill_n(data, count * stride, NAN);
  }
  explicit OwnedRows(std::span<const Floats> table) : OwnedRows(table.size(), table[0].size()) {
    for (int row = 0; row < count; ++row) std::ranges::copy(table[row], (*this)[row]);
  }
  Table table() const {
    Table table;
    for (int row = 0; row < count; ++row) table.emplace_back((*this)[row], (*this)[row] + width);
    return table;
  }
  Scratch memory;
};

// A matrix with its memory. `weights` has a row for each column.
struct PackedMatrix {
  PackedMatrix(Runtime& runtime, Dtype dtype, std::span<const Floats> weights, bool gated,
               const Floats& bias)
      : layout(dtype, weights[0].size(), weights.size() / (gated ? 2 : 1), gated),
        matrix(runtime, layout, memory, bias) {
    for (size_t i = 0; i < weights.size(); ++i) {
      pack(runtime, layout, memory, i,
           {reinterpret_cast<const byte*>(weights[i].data()), Dtype::kFp32, 1, layout.inputs});
    }
  }

  MatrixLayout layout;
  Mapping mapping{layout.bytes()};
  std::span<byte> memory{mapping.data(), layout.bytes()};
  Matrix matrix;
};

}  // namespace headstart::test
