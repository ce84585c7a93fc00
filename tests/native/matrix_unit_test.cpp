#include "matrix_unit.h"

#include "support.h"

namespace headstart::test {
namespace {

Table product_on(const std::string& isa, const MatrixUnit* unit, Dtype dtype, const Table& x,
                 const Table& w) {
  Runtime runtime(isa, 1);
  runtime.matrix_unit = unit;
  const PackedMatrix packed(runtime, dtype, w, true, Floats(w.size(), 0.5f));
  const OwnedRows rows(x), out(x.size(), w.size() / 2);
  packed.matrix.apply(rows, {}, {Activation::kSilu}, nullptr, out);
  // Once more, onto that as a residual, and with a bias for each row.
  packed.matrix.apply(rows, {}, {Activation::kGelu, 0.5f}, &out, out, {}, true);
  return out.table();
}

const MatrixUnit* real_unit;

void off_by_one(const Product& p) {
  real_unit->multiply[0](p);
  ++p.out[(p.row_count - 1) * p.out_stride + p.column];
}

}  // namespace

void test_matrix_unit(const std::string& isa, const MatrixUnit& unit) {
  auto expect_same = [&](const Table& x, const Table& w) {
    for (int i = 0; i < kDtypes; ++i) {
      if (!unit.multiply[i]) continue;
      expect(product_on(isa, &unit, Dtype(i), x, w) == product_on(isa, nullptr, Dtype(i), x, w),
             "the bits differ for dtype " + std::to_string(i));
    }
  };
  const int shapes[][3] = {{7, 64, 2},   {16, 1, 34},   {33, 576, 70},
                           {57, 257, 2}, {295, 300, 6}, {48, 1100, 2}};
  for (const auto& [rows, depth, columns] : shapes) {
    expect_same(gaussian(rows, depth), gaussian(columns, depth));
  }
  Table largest(16, unrotate(Floats(2048, 1)));  // every value is 127, and in some rows -127
  std::fill_n(largest.begin(), 5, unrotate(Floats(2048, -1)));
  expect_same(largest, largest);
  const Subject subject{isa, Dtype::kInt8, &unit};
  test_linear(subject), test_experts(subject);
  test_lora(subject), test_lora({isa, Dtype::kInt4, &unit});
  if (unit.attend) test_attention_on_unit(subject);

  Runtime runtime(isa, 1);
  real_unit = &unit;
  const MatrixUnit wrong{"wrong", true, unit.tile_rows, {off_by_one}, nullptr};
  expect(!try_matrix_unit(runtime, wrong).same_bits && !runtime.matrix_unit, "a wrong unit passed");
  const UnitTrial trial = try_matrix_unit(runtime, unit);
  expect(trial.same_bits && trial.passed() == bool(runtime.matrix_unit), "the trial is ignored");
  expect(!UnitTrial{true, 0.9}.passed() && UnitTrial{true, 2}.passed(), "speed does not count");
}

}  // namespace headstart::test
