#include "distribution.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <memory>
#include <numbers>
#include <numeric>

#include "memory.h"

namespace headstart {

// Some tokens and their weights, in the order of the vocabulary. A weight of 0 leaves a token out.
struct Candidates {
  std::span<int32_t> tokens;
  std::span<float> weights;
  std::unique_ptr<int32_t[]> token_memory;
  std::unique_ptr<float[]> weight_memory;
};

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
  const Candidates& candidates_;
  std::vector<double> bins_;
};

}  // namespace

Distribution::Distribution(const Kernels& kernels, std::span<const float> logits, float top,
                           float inverse_temperature)
    : kernels_(kernels),
      logits_(logits),
      top_(top),
      factor_(inverse_temperature * std::numbers::log2e_v<float>),
      block_sums_(divide_up(size(), kBlock)) {}

void Distribution::weigh(int first, int count) {
  kernels_.sum_weights(&logits_[first], count, top_, factor_, &block_sums_[first / kBlock]);
}

int Distribution::draw(const Truncation& truncation, double uniform) const {
  if (truncation.top_k || truncation.top_p < 1 || truncation.min_p > 0)
    return draw_truncated(truncation, uniform);
  const int first = locate(block_sums_, uniform) * kBlock;
  std::vector<float> weights;
  for (float logit : logits_.subspan(first, std::min(kBlock, size() - first)))
    weights.push_back(std::exp2((logit - top_) * factor_));
  return first + locate(weights, uniform);
}

std::vector<int> Distribution::likeliest(int count) const {
  // Each of the heaviest `count` blocks has a token of at least its mean weight.
  std::vector<float> heaviest(std::min<size_t>(count, block_sums_.size()));
  std::ranges::partial_sort_copy(block_sums_, heaviest, std::greater());
  const float least = std::ssize(heaviest) < count ? 0 : 0.99f * heaviest.back() / kBlock;
  std::vector<int> best(std::min(count, size()));
  const Candidates candidates = above(std::log2(least));
  std::ranges::partial_sort_copy(candidates.tokens, best, [&](int a, int b) {
    return logits_[a] > logits_[b] || (logits_[a] == logits_[b] && a < b);
  });
  return best;
}

double Distribution::total_weight() const { return total_of(block_sums_); }

// As in transformers, top-k comes first, then top-p among those tokens, then min-p.
int Distribution::draw_truncated(const Truncation& truncation, double uniform) const {
  const auto [top_k, top_p, min_p] = truncation;
  double mass = total_weight();
  // Lowers the threshold until enough tokens pass, or until weights are 0.
  Candidates candidates;
  for (float exponent = -4; exponent > -192; exponent += std::min(-4.0f, exponent / 2)) {
    candidates = above(exponent);
    if (top_k ? std::ssize(candidates.tokens) >= top_k
              : std::exp2(exponent) < min_p || total_of(candidates.weights) >= top_p * mass) {
      break;
    }
  }
  if (top_k) keep_likeliest(top_k, candidates), mass = total_of(candidates.weights);
  for (float& weight : candidates.weights) weight = weight < min_p ? 0 : weight;
  const Cumulative cumulative(logits_, candidates);
  const double kept = cumulative.reach(top_p * mass).mass;
  // The first token whose sum exceeds that share, rather than reaches it.
  return cumulative.reach(std::nextafter(uniform * kept, kept)).token;
}

Candidates Distribution::above(float exponent) const {
  const size_t room = block_sums_.size() * kBlock;
  auto tokens = std::make_unique_for_overwrite<int32_t[]>(room);
  auto weights = std::make_unique_for_overwrite<float[]>(room);
  const int listed =
      kernels_.list_likely({logits_.data(), size(), top_, factor_, exponent, block_sums_.data(),
                            0.99f * std::exp2(exponent), tokens.get(), weights.get()});
  const size_t count = std::min(listed, size());  // minus infinity lets the padding pass too
  return {{tokens.get(), count}, {weights.get(), count}, std::move(tokens), std::move(weights)};
}

void Distribution::keep_likeliest(int count, Candidates& candidates) const {
  if (count >= std::ssize(candidates.tokens)) return;
  std::vector<float> logits;
  for (int token : candidates.tokens) logits.push_back(logits_[token]);
  std::ranges::nth_element(logits, logits.begin() + count - 1, std::greater());
  for (size_t i = 0; i < logits.size(); ++i) {
    if (logits_[candidates.tokens[i]] < logits[count - 1]) candidates.weights[i] = 0;
  }
}

}  // namespace headstart
