#include <numeric>

#include "sampler.h"
#include "support.h"

namespace headstart::test {
namespace {

constexpr double kUniforms[] = {0, 0.1, 0.5, 0.77, 0.99, 1 - 0x1p-53};

// The tokens that may be drawn, in the order in which they share out the uniform numbers.
std::vector<int> kept_tokens(const Floats& logits, const std::vector<double>& weights,
                             const Truncation& truncation) {
  std::vector<int> tokens(logits.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  const auto [top_k, top_p, min_p] = truncation;
  if (!top_k && top_p == 1 && min_p == 0) return tokens;
  std::ranges::stable_sort(tokens, std::greater(), [&](int token) { return logits[token]; });
  if (top_k && top_k < std::ssize(tokens)) {
    const float last = logits[tokens[top_k - 1]];
    std::erase_if(tokens, [&](int token) { return logits[token] < last; });
  }
  double mass = 0, sum = 0;
  for (int token : tokens) mass += weights[token];
  size_t kept = 0;
  do sum += weights[tokens[kept++]];
  while (kept < tokens.size() && sum < top_p * mass && weights[tokens[kept]] >= min_p);
  tokens.resize(kept);
  return tokens;
}

// A draw lands on the token whose share of the exact cumulative distribution holds `uniform`.
void test_draws(const Kernels& kernels, const Floats& logits, const Sampling& sampling) {
  const float top = std::ranges::max(logits);
  std::vector<double> weights;
  for (double logit : logits)
    weights.push_back(std::exp((logit - top) * sampling.inverse_temperature));
  const std::vector<int> kept = kept_tokens(logits, weights, sampling.truncation);
  std::vector<double> ends = {0};
  for (int token : kept) ends.push_back(ends.back() + weights[token]);
  for (double uniform : kUniforms) {
    const int token = draw_token(kernels, logits, top, sampling, uniform);
    const size_t place = std::ranges::find(kept, token) - kept.begin();
    expect(place < kept.size() && weights[token] > 0, "an impossible token was drawn");
    const double share = weights[token] / ends.back();
    expect_near(ends[place] / ends.back() + share / 2, uniform, share / 2 + 1e-6, "draw");
  }
}

void test_draws(const Kernels& kernels, int vocabulary) {
  Floats logits = gaussian(1, vocabulary, 4)[0];
  if (vocabulary > 1) logits[1] = -INFINITY;
  Floats tied = logits;
  for (float& logit : tied) logit = std::round(logit);
  constexpr Truncation kTruncations[] = {{0, 1, 0},    {1, 0.9, 0},       {0, 0.95, 0},
                                         {0, 0, 0},    {40, 0.9, 0},      {0, 1, 0.01f},
                                         {3000, 1, 0}, {500, 0.99, 0.02f}};
  for (const Truncation& truncation : kTruncations) {
    for (float inverse_temperature : {0.2f, 1.0f, 50.0f}) {
      test_draws(kernels, logits, {inverse_temperature, truncation});
      test_draws(kernels, tied, {inverse_temperature, truncation});
    }
  }
}

void test_greedy(Runtime& runtime, int vocabulary) {
  const OwnedRows logits(gaussian(1, vocabulary));
  float* x = logits[0];
  auto likeliest = [&] {
    const Draw greedy{};
    int32_t token;
    sample_tokens(runtime, logits, {&greedy, 1}, {&token, 1});
    return token;
  };
  expect(likeliest() == std::max_element(x, x + vocabulary) - x, "the likeliest token");
  x[vocabulary / 2] = x[vocabulary - 1] = 50;
  expect(likeliest() == vocabulary / 2, "the first of a tie");
  std::fill_n(x, vocabulary - 1, -INFINITY);
  expect(likeliest() == vocabulary - 1, "the only possible token");
  for (float broken : {NAN, INFINITY}) {
    x[vocabulary / 3] = broken;
    expect(likeliest() == -1, "a logit that is not finite");
  }
  std::fill_n(x, vocabulary, -INFINITY);
  expect(likeliest() == -1, "no possible token");
}

// However the threads divide the rows, each gets the token that it would get alone.
void test_batch(Runtime& runtime, int vocabulary) {
  const Table table = gaussian(4, vocabulary, 2);
  const OwnedRows logits(table);
  for (double uniform : kUniforms) {
    const Draw draws[] = {{1, 0, 0.95, 0, uniform},
                          {0, 0, 1, 0, uniform},
                          {2, 0, 1, 0, uniform},
                          {0.5, 40, 1, 0, uniform}};
    for (int count : {1, 4}) {
      int32_t tokens[4];
      sample_tokens(runtime, logits.slice(0, count), draws, tokens);
      for (int row = 0; row < count; ++row) {
        const Draw& draw = draws[row];
        const auto best = std::ranges::max_element(table[row]);
        const int alone =
            draw.temperature == 0
                ? best - table[row].begin()
                : draw_token(runtime.kernels, table[row], *best,
                             {float(1 / draw.temperature), {draw.top_k, draw.top_p, 0}}, uniform);
        expect(tokens[row] == alone, "a row of a batch");
      }
    }
  }
}

}  // namespace

void test_sampler(const std::string& isa) {
  Runtime runtime(isa, 5);
  for (int vocabulary : {1, 7, 63, 64, 65, 576, 5000}) test_draws(runtime.kernels, vocabulary);
  for (int vocabulary : {1, 63, 64, 65, 576, 13'001}) {
    test_greedy(runtime, vocabulary);
    test_batch(runtime, vocabulary);
  }
}

}  // namespace headstart::test
