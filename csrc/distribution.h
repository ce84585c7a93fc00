// The probabilities that a row of logits gives its tokens. It never sorts the vocabulary.
#pragma once

#include <span>
#include <vector>

#include "kernels.h"

namespace headstart {

struct Truncation {
  int top_k;  // 0 keeps every token. Tokens that tie with the last one kept are kept too.
  double top_p;
  float min_p;  // of the likeliest token's probability
};

struct Candidates;

// A token's weight is its probability as a share of the likeliest token's. Only the sums of blocks
// are computed for all.
class Distribution {
 public:
  // `top` is the largest logit, and finite.
  Distribution(const Kernels& kernels, std::span<const float> logits, float top,
               float inverse_temperature);

  // Comes first, for all the tokens. `first` begins a block. Threads may each take a part.
  void weigh(int first, int count);

  // The token that lies `uniform` of the way through the distribution.
  int draw(const Truncation& truncation, double uniform) const;
  // The first `count` by logit. The lower id wins a tie.
  std::vector<int> likeliest(int count) const;
  double total_weight() const;

 private:
  int size() const { return static_cast<int>(logits_.size()); }
  int draw_truncated(const Truncation& truncation, double uniform) const;
  Candidates above(float exponent) const;
  void keep_likeliest(int count, Candidates& candidates) const;

  const Kernels& kernels_;
  std::span<const float> logits_;
  float top_, factor_;  // a weight is 2^((logit - top) * factor)
  std::vector<float> block_sums_;
};

}  // namespace headstart
