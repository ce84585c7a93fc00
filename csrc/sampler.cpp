#include "sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <memory>
#include <numbers>
#include <numeric>
#include <optional>
#include <ranges>

#include "isa/core.h"

namespace headstart {
namespace {

double total_of(std::span<const float> weights) {
  return std::transform_reduce(weights.begin(), weights.end(), 0.0, std::plus(),
                               [](double weight) { return weight; });
}

// The weight that lies `uniform` of the way through them all, which is never one of zero.
// `uniform` becomes how far through that weight it lies.
int locate(std::span<const float> weights, double& uniform) {
  double left = uniform * total_of(weights);
  int chosen = 0;
  for (int i = 0; i < std::ssize(weights) && left >= 0; ++i) {
    if (weights[i] == 0) continue;
    chosen = i, uniform = left / weights[i], left -= weights[i];
  }
  return chosen;
}

// Some tokens and their weights, in the order of the vocabulary. A weight of 0 leaves a token out.
struct Candidates {
  std::span<int32_t> tokens;
  std::span<float> weights;
};

// Goes through candidates from the likeliest down. Top-p often keeps thousands, and to sort them
// would take a fifth of a small model's step. So they are added up in narrow bins of weight, and
// only the bin that a search ends in is sorted.
class Cumulative {
 public:
  struct Place {
    int token;
    double mass;  // up to and including that token
  };

  Cumulative(std::span<const float> logits, const Candidates& candidates)
      : logits_(logits), candidates_(candidates) {
    for (float weight : candidates.weights) {
      if (weight == 0) continue;
      if (bin_of(weight) >= bins_.size()) bins_.resize(bin_of(weight) + 1);
      bins_[bin_of(weight)] += weight;
    }
  }

  // The first token with which the weights add up to `mass`, or else the last.
  Place reach(double mass) const {
    size_t bin = 0;
    double before = 0, within = 0;  // `within` is exact, so it ends at the bin's own sum
    while (bin + 1 < bins_.size() && before + bins_[bin] < mass) before += bins_[bin++];
    int token = 0;
    for (int index : sorted(bin)) {
      token = candidates_.tokens[index], within += candidates_.weights[index];
      if (before + within >= mass) break;
    }
    return {token, before + within};
  }

 private:
  // 32 bins for each power of two. The first holds the likeliest token, whose weight is 1.
  static uint32_t bin_of(float weight) {
    return (std::bit_cast<uint32_t>(1.0f) - std::bit_cast<uint32_t>(weight)) >> 18;
  }

  std::vector<int> sorted(size_t bin) const {
    std::vector<int> members;
    for (int index = 0; float weight : candidates_.weights) {
      if (bin_of(weight) == bin) members.push_back(index);
      ++index;
    }
    std::ranges::stable_sort(members, std::greater(),
                             [&](int index) { return logits_[candidates_.tokens[index]]; });
    return members;
  }

  std::span<const float> logits_;
  Candidates candidates_;
  std::vector<double> bins_;
};

// A token's weight is 2^((logit - top) * factor). Only the sums of blocks are computed for all.
class Distribution {
 public:
  Distribution(const Kernels& kernels, std::span<const float> logits, float top,
               float inverse_temperature)
      : kernels_(kernels),
        logits_(logits),
        top_(top),
        factor_(inverse_temperature * std::numbers::log2e_v<float>),
        block_sums_(divide_up(size(), kBlock)) {}

  // Comes first, for all the tokens. `first` begins a block. Threads may each take a part.
  void weigh(int first, int count) {
    kernels_.sum_weights(&logits_[first], count, top_, factor_, &block_sums_[first / kBlock]);
  }

  int draw(const Truncation& truncation, double uniform) const {
    if (truncation.top_k || truncation.top_p < 1 || truncation.min_p > 0)
      return draw_truncated(truncation, uniform);
    const int first = locate(block_sums_, uniform) * kBlock;
    std::vector<float> weights;
    for (float logit : logits_.subspan(first, std::min(kBlock, size() - first)))
      weights.push_back(std::exp2((logit - top_) * factor_));
    return first + locate(weights, uniform);
  }

  double total() const { return total_of(block_sums_); }

 private:
  int size() const { return static_cast<int>(logits_.size()); }

  // As in transformers, top-k comes first, then top-p among those tokens, then min-p.
  int draw_truncated(const Truncation& truncation, double uniform) const {
    const auto [top_k, top_p, min_p] = truncation;
    double mass = total();
    const size_t room = block_sums_.size() * kBlock;
    const auto tokens = std::make_unique_for_overwrite<int32_t[]>(room);
    const auto weights = std::make_unique_for_overwrite<float[]>(room);
    // Lowers the threshold until enough tokens pass, or until weights are 0.
    Candidates candidates;
    for (float exponent = -4; exponent > -192; exponent += std::min(-4.0f, exponent / 2)) {
      const size_t count =
          kernels_.list_likely({logits_.data(), size(), top_, factor_, exponent, block_sums_.data(),
                                0.99f * std::exp2(exponent), tokens.get(), weights.get()});
      candidates = {{tokens.get(), count}, {weights.get(), count}};
      if (top_k ? std::ssize(candidates.tokens) >= top_k
                : std::exp2(exponent) < min_p || total_of(candidates.weights) >= top_p * mass) {
        break;
      }
    }
    if (top_k) keep_likeliest(top_k, candidates), mass = total_of(candidates.weights);
    for (float& weight : candidates.weights) weight = weight < min_p ? 0 : weight;
    const Cumulative cumulative(logits_, candidates);
    const double kept = cumulative.reach(top_p * mass).mass;
    // A token's share of the way leaves out its own end.
    return cumulative.reach(std::nextafter(uniform * kept, kept)).token;
  }

  void keep_likeliest(int count, const Candidates& candidates) const {
    if (count >= std::ssize(candidates.tokens)) return;
    std::vector<float> logits;
    for (int token : candidates.tokens) logits.push_back(logits_[token]);
    std::ranges::nth_element(logits, logits.begin() + count - 1, std::greater());
    for (size_t i = 0; i < logits.size(); ++i) {
      if (logits_[candidates.tokens[i]] < logits[count - 1]) candidates.weights[i] = 0;
    }
  }

  const Kernels& kernels_;
  std::span<const float> logits_;
  float top_, factor_;
  std::vector<float> block_sums_;
};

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
  if (std::ranges::none_of(distributions, &std::optional<Distribution>::has_value)) return;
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
  Ranking ranking{top + std::log(distribution.total()), 1, {}};
  for (const float own = logits[token]; float logit : logits) ranking.rank += logit > own;

  const auto ids = std::views::iota(0, static_cast<int>(logits.size()));
  ranking.best.resize(std::min<size_t>(count, logits.size()));
  std::partial_sort_copy(
      ids.begin(), ids.end(), ranking.best.begin(), ranking.best.end(),
      [&](int a, int b) { return logits[a] > logits[b] || (logits[a] == logits[b] && a < b); });
  return ranking;
}

}  // namespace headstart
