#include "sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <optional>

#include "isa/core.h"

namespace headstart {
namespace {

// With fewer rows than threads, each row is cut into parts. A thread's part is then about the one
// that it computed, and is still in its cache.
class RowParts {
 public:
  RowParts(ThreadPool& pool, const Rows& rows)
      : pool_(pool),
        rows_(rows),
        size_(round_up(
            std::max(kMinLogits, divide_up(rows.width, divide_up(pool.size(), rows.count))),
            kBlock)) {}

  int per_row() const { return divide_up(rows_.width, size_); }

  // Calls visit(row, part, first, count).
  void run(const auto& visit) const {
    pool_.run(rows_.count * per_row(), [&](int task, int) {
      const int part = task % per_row(), first = part * size_;
      visit(task / per_row(), part, first, std::min(size_, rows_.width - first));
    });
  }

 private:
  static constexpr int kMinLogits = 4096;  // fewer take less time than handing them over

  ThreadPool& pool_;
  const Rows& rows_;
  int size_;
};

// The first of the likeliest of these tokens, or -1.
int best_of(const float* logits, std::span<const int> tokens) {
  if (std::ranges::min(tokens) < 0) return -1;
  const int best = *std::ranges::max_element(tokens, {}, [&](int token) { return logits[token]; });
  return std::isfinite(logits[best]) ? best : -1;
}

}  // namespace

int draw_token(const Kernels& kernels, std::span<const float> logits, float top,
               const Sampling& sampling, double uniform) {
  const KernelFloatMode mode;
  Distribution distribution(kernels, logits, top, sampling.inverse_temperature);
  distribution.weigh(0, static_cast<int>(logits.size()));
  return distribution.draw(sampling.truncation, uniform);
}

void sample_tokens(Runtime& runtime, const Rows& logits, std::span<const Draw> draws,
                   std::span<int32_t> tokens) {
  const RowParts parts(runtime.pool, logits);
  const int per_row = parts.per_row();
  std::vector<int> bests(logits.count * per_row);
  parts.run([&](int row, int part, int first, int count) {
    const int best = runtime.kernels.likeliest(logits[row] + first, count);
    bests[row * per_row + part] = best < 0 ? best : first + best;
  });

  std::vector<std::optional<Distribution>> distributions(logits.count);
  for (int row = 0; row < logits.count; ++row) {
    const int best = tokens[row] =
        best_of(logits[row], std::span(bests).subspan(row * per_row, per_row));
    if (best < 0 || draws[row].temperature == 0) continue;
    distributions[row].emplace(runtime.kernels, std::span(logits[row], logits.width),
                               logits[row][best], float(1 / draws[row].temperature));
  }
  if (std::ranges::none_of(distributions, [](const auto& each) { return each.has_value(); }))
    return;
  parts.run([&](int row, int, int first, int count) {
    if (distributions[row]) distributions[row]->weigh(first, count);
  });
  runtime.pool.run(logits.count, [&](int row, int) {
    const auto [_, top_k, top_p, min_p, uniform] = draws[row];
    if (distributions[row])
      tokens[row] = distributions[row]->draw({top_k, top_p, float(min_p)}, uniform);
  });
}

void mask_logits(std::span<float> logits, std::span<const uint8_t> allowed) {
  constexpr float kNever = -std::numeric_limits<float>::infinity();
  require(allowed.size() * 8 >= logits.size(), "the mask is shorter than the logits");
  // Most words allow everything or nothing, so only their exceptions are visited.
  for (size_t first = 0; first < logits.size(); first += 64) {
    const size_t count = std::min<size_t>(64, logits.size() - first);
    const uint64_t in_range = ~uint64_t{0} >> (64 - count);
    uint64_t word = 0;
    for (size_t i = 0; i < count; i += 8) word |= uint64_t{allowed[(first + i) / 8]} << i;
    if ((word & in_range) == 0) {
      std::fill_n(&logits[first], count, kNever);
      continue;
    }
    for (uint64_t banned = ~word & in_range; banned; banned &= banned - 1) {
      logits[first + std::countr_zero(banned)] = kNever;
    }
  }
}

Ranking rank_tokens(const Kernels& kernels, std::span<const float> logits, float top, int token,
                    int count) {
  const KernelFloatMode mode;
  Distribution distribution(kernels, logits, top, 1);
  distribution.weigh(0, static_cast<int>(logits.size()));
  Ranking ranking{top + std::log(distribution.total_weight()), 1, {}};
  for (const float own = logits[token]; float logit : logits) ranking.rank += logit > own;
  if (count > 0) ranking.best = distribution.likeliest(count);
  return ranking;
}

}  // namespace headstart
