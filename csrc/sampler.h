// Masks, samples from and ranks rows of logits.
#pragma once

#include <span>
#include <vector>

#include "distribution.h"
#include "runtime.h"

namespace headstart {

struct Sampling {
  float inverse_temperature;
  Truncation truncation;
};

// The token that lies `uniform` of the way through the distribution. `top` is the largest logit.
int draw_token(const Kernels& kernels, std::span<const float> logits, float top,
               const Sampling& sampling, double uniform);

// As headstart.backends.base.Draw.
struct Draw {
  double temperature;  // 0 takes the likeliest token
  int top_k;
  double top_p, min_p, uniform;
};

// A token for each row, as draw_token gives it. -1 if a logit is NaN, or the largest is infinite.
void sample_tokens(Runtime& runtime, const Rows& logits, std::span<const Draw> draws,
                   std::span<int32_t> tokens);

// Sets a logit to minus infinity unless its bit is set. Token 0 is the lowest bit of byte 0.
void mask_logits(std::span<float> logits, std::span<const uint8_t> allowed);

struct Ranking {
  double log_total;       // a logit minus this is a log-probability
  int rank;               // of the token asked about: 1 unless another is likelier
  std::vector<int> best;  // the likeliest tokens, in order; the lower id wins a tie
};

// `top` is the largest logit, and finite.
Ranking rank_tokens(const Kernels& kernels, std::span<const float> logits, float top, int token,
                    int count);

}  // namespace headstart
