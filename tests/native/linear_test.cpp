#include "linear.h"

#include "support.h"

namespace headstart::test {
namespace {

struct Options {
  Floats bias = {};
  Activation activation = Activation::kNone;
  bool gated = false;
  const Table* residual = nullptr;
  int threads = 2;
  bool precise = false;
};

Table product(const Subject& subject, const Table& x, const Table& w, const Options& options = {}) {
  Runtime runtime(subject.isa, options.threads);
  runtime.matrix_unit = subject.unit;
  const PackedMatrix packed(runtime, subject.dtype, w, options.gated, options.bias);
  const Matrix& matrix = packed.matrix;
  const OwnedRows out(x.size(), matrix.outputs()),
      residual(options.residual ? *options.residual : x);
  matrix.apply(OwnedRows(x), {}, {options.activation}, options.residual ? &residual : nullptr, out,
               {}, options.precise);
  return out.table();
}

// Returns the root mean square error, as a share of the typical product.
double expect_product(const Subject& subject, const Table& x, const Table& w) {
  const Table got = product(subject, x, w);
  const size_t depth = w[0].size();
  double squared_error = 0, squared_typical = 0;
  for (size_t row = 0; row < x.size(); ++row) {
    for (size_t column = 0; column < w.size(); ++column) {
      double exact = 0, magnitude = 0, xx = 0, ww = 0;
      for (size_t k = 0; k < depth; ++k) {
        const double a = x[row][k], b = w[column][k];
        exact += a * b, magnitude += std::abs(a * b), xx += a * a, ww += b * b;
      }
      // The size of the product, had the rows been independent.
      const double typical = std::sqrt(xx * ww / depth);
      // Floats: the worst case of rounding, with fp16's subnormal weights. int8: independent
      // errors have a deviation near 0.01 of `typical`, and aligned ones reach 0.025 of the sum.
      // Rounding to int4 errs seven times as much. The tests give the unrotated kind exact levels.
      const double tolerance =
          subject.dtype == Dtype::kInt4 ? 0.45 * typical + 0.03 * std::abs(exact) + 1e-20
          : subject.quantized()
              ? 0.07 * typical + 0.03 * std::abs(exact) + 1e-20
              : (depth * 0x1p-23 + subject.rounding()) * magnitude +
                    (subject.dtype == Dtype::kFp16 ? 0x1p-25 * std::sqrt(xx * depth) : 0);
      expect_near(got[row][column], exact, tolerance,
                  "row " + std::to_string(row) + ", column " + std::to_string(column));
      squared_error += std::pow(got[row][column] - exact, 2), squared_typical += typical * typical;
    }
  }
  return std::sqrt(squared_error / squared_typical);
}

// Rows that, once rotated, put all their weight where the integer sums are tightest.
Table extremes(int depth, float magnitude) {
  Table rows = {Floats(depth)};
  for (uint32_t places : {0xffffffffu, 0x33333333u, 0x3333u, 0x33u, 0x13u, 0x3u, 0x1u, 0xfu}) {
    for (uint32_t negative : {0u, 0xffffffffu, 0xaaaaaaaau}) {
      Floats rotated(depth);
      for (int k = 0; k < depth; ++k) {
        if (places >> k % 32 & 1) rotated[k] = negative >> k % 32 & 1 ? -magnitude : magnitude;
      }
      rows.push_back(unrotate(rotated));
    }
  }
  return rows;
}

double activate(Activation activation, double x) {
  if (activation == Activation::kSilu) return x / (1 + std::exp(-x));
  if (activation == Activation::kRelu) return std::max(x, 0.0);
  if (activation == Activation::kNone) return x;
  if (activation == Activation::kGelu) return x / 2 * std::erfc(-x / std::sqrt(2.0));
  return x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
}

// Starts from the kernel's own plain product, so that int8 is held to the same bound as floats.
void test_epilogue(const Subject& subject, Activation activation, bool gated, int outputs) {
  Table x = gaussian(7, 40);
  for (float& value : x[0]) value *= 1e4f;  // far into both tails of the activation
  const Table w = gaussian(outputs * (gated ? 2 : 1), 40, 0.3f), residual = gaussian(7, outputs);
  const Floats bias = gaussian(1, w.size())[0];
  const Table plain = product(subject, x, w);
  const Table got = product(subject, x, w, {bias, activation, gated, &residual});
  for (size_t row = 0; row < x.size(); ++row) {
    for (int i = 0; i < outputs; ++i) {
      const double up = gated ? double(plain[row][outputs + i]) + bias[outputs + i] : 1;
      const double exact = activate(activation, double(plain[row][i]) + bias[i]) * up;
      const double gelu_error = subject.quantized() ? 1e-4 : 1e-6;
      const double tolerance = 2e-6 * (1 + std::abs(exact)) +
                               (activation == Activation::kGelu) * gelu_error * std::abs(up);
      expect_near(got[row][i], exact + residual[row][i], tolerance, "epilogue");
    }
  }
}

// Beside a huge activation the others round to nothing. Where its weight is 0, they are the
// product.
void test_precise(const Subject& subject) {
  Table x = gaussian(7, 192), w = gaussian(2 * 20, 192);
  for (Floats& row : w) std::fill_n(row.begin(), kBlock, 0);
  const Floats bias = gaussian(1, w.size())[0];
  const Table expected = product(subject, x, w, {.bias = bias, .gated = true});
  for (Floats& row : x) row[3] = 3000;
  auto error = [&](bool precise) {
    const Table got = product(subject, x, w, {.bias = bias, .gated = true, .precise = precise});
    double lost = 0, total = 0;
    for (size_t row = 0; row < x.size(); ++row) {
      for (size_t i = 0; i < got[row].size(); ++i) {
        lost += std::pow(got[row][i] - expected[row][i], 2), total += std::pow(expected[row][i], 2);
      }
    }
    return std::sqrt(lost / total);
  };
  // int4 also errs in the sum that its offsets multiply, which no second product makes up for.
  const double tolerance = is_int4(subject.dtype) ? error(false) / 3 : 0.04;
  expect_near(error(true), 0, tolerance, "a precise product");
}

void test_same_bits(const Subject& subject) {
  const Table x = gaussian(13, 100), w = gaussian(70, 100);
  const Table together = product(subject, x, w, {.threads = 3});
  for (int count = 1; count < 13; ++count) {
    const Table part = product(subject, Table(x.end() - count, x.end()), w, {.threads = 1});
    expect(part == Table(together.end() - count, together.end()), "a row depends on its tile");
  }
}

// As a 4-bit file has them: each group has its own step and zero, and may leave levels unused.
Table on_levels(int rows, int width) {
  std::uniform_real_distribution<float> share(0, 1);
  Table table(rows, Floats(width));
  for (Floats& row : table) {
    for (int first = 0; first < width; first += 32) {
      const float step = 0.3f + share(generator), zero = 4 + 7 * share(generator);
      const int used = 1 + generator() % 16, lowest = generator() % (17 - used);
      for (int k = first; k < std::min(width, first + 32); ++k) {
        row[k] = step * (int(lowest + generator() % used) - zero);
      }
    }
  }
  return table;
}

// The same for a codebook. Each group has its own step, and may use only some small entries.
Table from_codebook(const Floats& codebook, int rows, int width) {
  Table table(rows, Floats(width));
  for (Floats& row : table) {
    for (int first = 0; first < width; first += 32) {
      const int unused = generator() % 2 * (generator() % 4), sign = generator() % 2 ? 1 : -1;
      const float step = sign * 10.0f / codebook[0] / (1 + generator() % 3);
      for (int k = first; k < first + 32; ++k) {
        row[k] = step * codebook[unused + generator() % (codebook.size() - 2 * unused)];
      }
    }
  }
  return table;
}

// One-hot rows read the weights back, so no activation is rounded.
void test_levels_are_kept(const Subject& subject, const Table& w, double tolerance) {
  Table x(352, Floats(352));
  for (int k = 0; k < 352; ++k) x[k][k] = 1;
  const Table got = product(subject, x, w);
  for (int k = 0; k < 352; ++k) {
    for (int i = 0; i < 20; ++i) expect_near(got[k][i], w[i][k], tolerance, "a weight");
  }
}

// Enough rows for two passes, each of which takes the depth in pieces.
void test_many_rows(const Subject& subject, int rows, int depth) {
  const Table x = gaussian(rows, depth), w = gaussian(3, depth);
  const Table together = product(subject, x, w, {.threads = 1});
  for (int row : {0, rows / 2, rows / 2 + 6, rows - 1}) {
    expect(product(subject, {x[row]}, w)[0] == together[row], "a row depends on its batch");
  }
}

}  // namespace

void test_int4(const std::string& isa) {
  const Subject rotated{isa, Dtype::kInt4}, unrotated{isa, Dtype::kInt4Even};
  const int shapes[][3] = {{1, 32, 1}, {2, 96, 17}, {5, 576, 33}, {17, 256, 65}, {31, 2080, 5}};
  for (const auto& [rows, depth, columns] : shapes) {
    const Table x = gaussian(rows, depth), w = gaussian(columns, depth - 1);
    const Table levels = on_levels(columns, depth);
    const double kept = expect_product({isa, Dtype::kInt4Unrotated}, x, levels);
    const double expanded = expect_product(unrotated, x, levels);
    const double rounded = expect_product(rotated, gaussian(rows, depth - 1), w);
    if (rows * columns < 1000) continue;
    expect_near(kept, 0, 0.01, "the mean error");
    expect_near(expanded, 0, 0.014, "the mean error");  // as int8's
    expect_near(rounded, 0, 0.078, "the mean error");   // Q4_0 has 0.086
  }
  test_levels_are_kept({isa, Dtype::kInt4Unrotated}, on_levels(20, 352), 0.1);
  // Expanding rounds them to int8, whose step is up to 0.12 here. It errs by 1.25 steps at most.
  test_levels_are_kept(unrotated, on_levels(20, 352), 0.15);
  const Floats iq4 = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  const Floats mxfp4 = {-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6};
  for (const auto& [dtype, codebook] :
       {std::pair(Dtype::kInt4Iq4, iq4), {Dtype::kInt4Mxfp4, mxfp4}}) {
    const Subject subject{isa, dtype};
    test_levels_are_kept(subject, from_codebook(codebook, 20, 352), codebook == iq4 ? 0.2 : 0.06);
    expect_near(expect_product(subject, gaussian(14, 288), from_codebook(codebook, 70, 288)), 0,
                0.025, "the mean error");
    const Table largest = {Floats(64, 1), Floats(64, -1), Floats(64)};
    expect_product(subject, largest, largest);
  }
  // The largest sums of either sign, and weights that are all the same.
  Table x = {Floats(512, 1e12f), Floats(512, -1e-12f), Floats(512)}, w = x;
  w[0][5] = w[1][5] = 0;
  expect_product(unrotated, x, w);
  // Columns that fill int8's range, in some of which an unused level lies beyond it.
  Table ends(20, Floats(352));
  for (int i = 0; i < 20; ++i) {
    for (int k = 0; k < 352; ++k) ends[i][k] = k % (15 + i % 2) - (6.4f + i / 8.0f);
  }
  test_levels_are_kept(unrotated, ends, 0.1);
  const Table deep = extremes(4096, 1);
  expect_product(rotated, Table(&deep[1], &deep[4]), Table(&deep[1], &deep[4]));

  for (const Subject& subject : {rotated, unrotated}) {
    test_epilogue(subject, Activation::kNone, false, 65);
    test_epilogue(subject, Activation::kSilu, true, 41);
    test_same_bits(subject);
    test_precise(subject);
    test_many_rows(subject, 272, 300);
  }
}

void test_spans(const std::string& isa) {
  const Subject spans{isa, Dtype::kInt8Spans};
  expect_near(expect_product(spans, gaussian(8, 600), gaussian(70, 600)), 0, 0.014,
              "the mean error");
  test_same_bits(spans);
  test_precise(spans);
  // An outlier whose weights are zeros leaves the other spans, and so the product, as they were.
  Table x = gaussian(7, 600), w = gaussian(20, 600);
  for (Floats& row : w) std::fill_n(row.begin(), 256, 0);
  const Table expected = product(spans, x, w);
  for (Floats& row : x) row[3] = 3000;
  expect(product(spans, x, w) == expected, "an outlier reaches another span");
}

void test_linear(const Subject& subject) {
  const int shapes[][3] = {{1, 1, 1},    {2, 63, 17},  {3, 64, 64},  {4, 65, 15},   {5, 576, 33},
                           {6, 130, 65}, {7, 31, 129}, {17, 96, 50}, {101, 2100, 3}};
  for (const auto& [rows, depth, columns] : shapes) {
    const double error = expect_product(subject, gaussian(rows, depth), gaussian(columns, depth));
    if (rows * columns >= 100) expect_near(error, 0, 0.014, "the mean error");
  }
  expect_product(subject, extremes(64, 1e12f), extremes(64, 1));
  expect_product(subject, extremes(128, 1e-12f), extremes(128, 100));
  const Table deep = extremes(28672, 1);  // Llama 70B's widest input
  expect_product(subject, Table(&deep[1], &deep[3]), Table(&deep[1], &deep[6]));

  for (Activation activation : {Activation::kNone, Activation::kSilu, Activation::kGeluTanh,
                                Activation::kRelu, Activation::kGelu}) {
    test_epilogue(subject, activation, false, 65);
    test_epilogue(subject, activation, true, 41);
  }
  test_same_bits(subject);
  test_precise(subject);
  if (subject.quantized()) test_many_rows(subject, 272, 64), test_many_rows(subject, 50, 1400);
}

}  // namespace headstart::test
