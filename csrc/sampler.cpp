#include "sampler.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <vector>

#include "isa/core.h"
#include "memory.h"

namespace headstart {
namespace {

double total_of(std::span<const float> weights) {
  return std::accumulate(weights.begin(), weights.end(), 0.0);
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

// A token's weight is 2^((logit - top) * factor). Only the sums of blocks are computed for all.
class Distribution {
 public:
  Distribution(const Kernels& kernels, std::span<const float> logits, float top, float factor)
      : logits_(logits), top_(top), factor_(factor), block_sums_(divide_up(size(), kBlock)) {
    kernels.sum_weights(logits.data(), size(), top, factor, block_sums_.data());
  }

  int draw(double uniform) const {
    const int first = locate(block_sums_, uniform) * kBlock;
    std::vector<int> block(std::min(kBlock, size() - first));
    std::iota(block.begin(), block.end(), first);
    return first + locate(weights_of(block), uniform);
  }

  int draw_truncated(int top_k, double top_p, double uniform) const {
    double total = total_of(block_sums_);
    // Lowers the bar until enough tokens pass. Usually few do, and only those get sorted.
    std::vector<int> tokens;
    for (float exponent = -4; exponent > -256; exponent += std::min(-4.0f, exponent / 2)) {
      tokens = tokens_above(exponent);
      if (top_k ? std::ssize(tokens) >= top_k : total_of(weights_of(tokens)) >= top_p * total)
        break;
    }
    std::ranges::stable_sort(tokens, std::greater(), [&](int token) { return logits_[token]; });
    if (top_k && top_k < std::ssize(tokens)) {
      const float last = logits_[tokens[top_k - 1]];
      std::erase_if(tokens, [&](int token) { return logits_[token] < last; });
    }
    const std::vector<float> weights = weights_of(tokens);
    if (top_k) total = total_of(weights);
    size_t kept = 1;
    for (double sum = weights[0]; kept < weights.size() && sum < top_p * total;) {
      sum += weights[kept++];
    }
    return tokens[locate({weights.data(), kept}, uniform)];
  }

 private:
  int size() const { return static_cast<int>(logits_.size()); }
  float exponent_of(int token) const { return (logits_[token] - top_) * factor_; }

  std::vector<float> weights_of(const std::vector<int>& tokens) const {
    std::vector<float> weights(tokens.size());
    std::ranges::transform(tokens, weights.begin(),
                           [&](int t) { return std::exp2(exponent_of(t)); });
    return weights;
  }

  std::vector<int> tokens_above(float exponent) const {
    const float least_sum = 0.99f * std::exp2(exponent);
    std::vector<int> tokens;
    for (int first = 0; first < size(); first += kBlock) {
      if (block_sums_[first / kBlock] < least_sum) continue;
      for (int token = first; token < std::min(first + kBlock, size()); ++token) {
        if (exponent_of(token) >= exponent) tokens.push_back(token);
      }
    }
    return tokens;
  }

  std::span<const float> logits_;
  float top_, factor_;
  std::vector<float> block_sums_;
};

}  // namespace

int draw_token(const Kernels& kernels, std::span<const float> logits, float top,
               const Sampling& sampling, double uniform) {
  const KernelFloatMode mode;
  const Distribution distribution(kernels, logits, top,
                                  sampling.inverse_temperature * std::numbers::log2e_v<float>);
  if (!sampling.top_k && sampling.top_p >= 1) return distribution.draw(uniform);
  return distribution.draw_truncated(sampling.top_k, sampling.top_p, uniform);
}

}  // namespace headstart
