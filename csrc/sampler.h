// Draws a token in one vector pass over the logits, without sorting the vocabulary.
#pragma once

#include <span>

#include "kernels.h"

namespace headstart {

struct Sampling {
  float inverse_temperature;
  int top_k;  // 0 keeps every token. Tokens that tie with the last one kept are kept too.
  double top_p;
};

// The token that lies `uniform` of the way through the distribution. `top` is the largest logit.
int draw_token(const Kernels& kernels, std::span<const float> logits, float top,
               const Sampling& sampling, double uniform);

}  // namespace headstart
