#include "experts.h"

#include <deque>
#include <numeric>

#include "support.h"

namespace headstart::test {
namespace {

constexpr int kWidth = 70, kInner = 41, kCount = 5, kPerRow = 2;

// The same random experts on any number of threads.
class Mixture {
 public:
  Mixture(const Subject& subject, int threads, bool renormalizes)
      : runtime_(subject.isa, threads), dtype_(subject.dtype) {
    static const Table ins = gaussian(kCount * 2 * kInner, kWidth, 0.2f);
    static const Table outs = gaussian(kCount * kWidth, kInner, 0.2f);
    runtime_.matrix_unit = subject.unit;
    experts_ = {{}, {}, {Activation::kSilu}, {Activation::kNone, 0.3f}, kPerRow, renormalizes};
    for (int i = 0; i < kCount; ++i) {
      experts_.ins.push_back(matrix(std::span(ins).subspan(i * 2 * kInner, 2 * kInner), true));
      experts_.outs.push_back(matrix(std::span(outs).subspan(i * kWidth, kWidth), false));
    }
    experts_.check();
  }

  // The rows are their own residual.
  Table mix(std::span<const Floats> x, std::span<const Floats> logits) {
    const OwnedRows rows(x), out(x.size(), kWidth);
    experts_.apply(runtime_, rows, {}, OwnedRows(logits), &rows, out);
    return out.table();
  }

  // One expert as a plain MLP, which test_linear vouches for.
  Table pass(int expert, const Table& x) {
    const OwnedRows inner(x.size(), kInner), out(x.size(), kWidth);
    experts_.ins[expert].apply(OwnedRows(x), {}, experts_.after_in, nullptr, inner);
    experts_.outs[expert].apply(inner, {}, experts_.after_out, nullptr, out);
    return out.table();
  }

 private:
  Matrix matrix(std::span<const Floats> w, bool gated) {
    return packed_.emplace_back(runtime_, dtype_, w, gated, Floats{}).matrix;
  }

  Runtime runtime_;
  Dtype dtype_;
  std::deque<PackedMatrix> packed_;
  Experts experts_;
};

void test_mixture(const Subject& subject, int rows, bool renormalizes) {
  const Table x = gaussian(rows, kWidth);
  Table logits = gaussian(rows, kCount), passed[kCount];
  for (Floats& row : logits) row[1] = -30;  // an expert that no row chooses
  logits[0] = {1, -30, 1, 1, 1};            // a tie
  Mixture one(subject, 1, renormalizes);
  for (int expert = 0; expert < kCount; ++expert) passed[expert] = one.pass(expert, x);
  const Table got = one.mix(x, logits);

  for (int row = 0; row < rows; ++row) {
    std::vector<int> order(kCount);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](int expert) { return -logits[row][expert]; });
    double total = 0;
    for (int i = 0; i < (renormalizes ? kPerRow : kCount); ++i) {
      total += std::exp(double(logits[row][order[i]]));
    }
    for (int k = 0; k < kWidth; ++k) {
      double exact = x[row][k];
      for (int i = 0; i < kPerRow; ++i) {
        exact += std::exp(double(logits[row][order[i]])) / total * passed[order[i]][row][k];
      }
      expect_near(got[row][k], exact, 1e-5, "a mixture");
    }
  }
  expect(Mixture(subject, renormalizes ? 3 : 33, renormalizes).mix(x, logits) == got,
         "threads change the result");
  expect(one.mix({&x.back(), 1}, {&logits.back(), 1})[0] == got.back(), "a row depends on others");
  expect(std::isnan(one.mix({&x[0], 1}, Table{Floats(kCount, NAN)})[0][0]), "NaN is hidden");
}

}  // namespace

void test_experts(const Subject& subject) {
  test_mixture(subject, 3, false);
  test_mixture(subject, 130, true);  // two waves on one thread
}

}  // namespace headstart::test
