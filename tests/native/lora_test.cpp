#include "lora.h"

#include <deque>
#include <numeric>

#include "support.h"

namespace headstart::test {
namespace {

using Outputs = std::vector<std::pair<double, double>>;

Floats flattened(const Table& table) {
  Floats all;
  for (const Floats& row : table) all.insert(all.end(), row.begin(), row.end());
  return all;
}

Tensor tensor_of(const Floats& all, size_t rows) {
  return {reinterpret_cast<const byte*>(all.data()), Dtype::kFp32, int(rows),
          int(all.size() / rows)};
}

// An update of a fused matrix: each of its parts has a run of the ranks, which may be empty.
struct Factors {
  Factors(int inputs, const std::vector<int>& widths, const std::vector<int>& ranks) {
    a = gaussian(std::accumulate(ranks.begin(), ranks.end(), 0), inputs, 0.02f);
    for (size_t part = 0, first = 0; part < widths.size(); first += ranks[part++]) {
      for (const Floats& own : gaussian(widths[part], ranks[part], 1e-3f)) {
        std::ranges::copy(own, b.emplace_back(a.size()).begin() + first);
      }
    }
  }

  // Each output of B (A x), and the size that it would have if its terms were independent.
  Outputs exact(const float* x) const {
    Outputs outputs(b.size());
    for (size_t rank = 0; rank < a.size(); ++rank) {
      double sum = 0, squares = 0;
      for (size_t k = 0; k < a[rank].size(); ++k) {
        const double term = double(a[rank][k]) * x[k];
        sum += term, squares += term * term;
      }
      for (size_t i = 0; i < b.size(); ++i) {
        outputs[i].first += b[i][rank] * sum;
        outputs[i].second += squares * b[i][rank] * b[i][rank];
      }
    }
    for (auto& [sum, size] : outputs) size = std::sqrt(size);
    return outputs;
  }

  Table a, b;
};

// The matrix is zero, so that its own rounding hides nothing.
void expect_updates(const Subject& subject, int inputs, const std::vector<int>& widths,
                    const std::vector<std::vector<int>>& ranks, bool gated) {
  Runtime runtime(subject.isa, 2);
  runtime.matrix_unit = subject.unit;
  const int columns = std::accumulate(widths.begin(), widths.end(), 0), outputs = columns >> gated;
  const MatrixLayout layout(subject.dtype, inputs, outputs, gated);
  const Mapping memory(layout.bytes());
  const Matrix matrix(runtime, layout, {memory.data(), layout.bytes()}, {});
  std::vector<Factors> factors;
  std::deque<LowRank> packed;
  for (const std::vector<int>& own : ranks) {
    const Factors& f = factors.emplace_back(inputs, widths, own);
    packed.emplace_back(layout, tensor_of(flattened(f.a), f.a.size()),
                        tensor_of(flattened(f.b), columns));
  }

  std::vector<int> chosen;  // runs of every length up to two tiles. -1 is no adapter
  for (int length = 1; length <= 13; ++length) {
    chosen.insert(chosen.end(), length, length % (std::ssize(ranks) + 1) - 1);
  }
  std::vector<const Update*> updates;
  for (int each : chosen) updates.push_back(each < 0 ? nullptr : &packed[each].update());
  const OwnedRows x(gaussian(chosen.size(), inputs)), out(x.count, outputs), alone(1, outputs);
  matrix.apply(x, {}, {}, nullptr, out, updates);

  const double rounding = packed[0].update().quantized ? 0.06 : 1e-5;
  for (int row = 0; row < x.count; ++row) {
    const Outputs exact = chosen[row] < 0 ? Outputs(columns) : factors[chosen[row]].exact(x[row]);
    for (int output = 0; output < outputs; ++output) {
      const auto [gate, size] = exact[output];
      const auto [up, up_size] = gated ? exact[outputs + output] : std::pair(1., 0.);
      const double tolerance =
          rounding * (size * (std::abs(up) + up_size) + up_size * std::abs(gate));
      expect_near(out[row][output], gate * up, tolerance,
                  "row " + std::to_string(row) + ", output " + std::to_string(output));
    }
    matrix.apply(x.slice(row, 1), {}, {}, nullptr, alone, std::span(updates).subspan(row, 1));
    expect(std::equal(alone[0], alone[0] + outputs, out[row]), "a row depends on the batch");
  }
}

}  // namespace

void test_lora(const Subject& subject) {
  expect_updates(subject, 1, {1}, {{1}}, false);
  expect_updates(subject, 130, {72, 24, 150}, {{16, 16, 16}, {3, 0, 5}, {0, 70, 0}}, false);
  expect_updates(subject, 64, {75, 75}, {{4, 9}, {1, 1}}, true);
}

}  // namespace headstart::test
