#include "attention/paged.h"

#include <numeric>

#include "support.h"

namespace headstart::test {
namespace {

struct Problem {
  AttentionShape shape;
  Table qkv;
  Scoring scoring{1 / std::sqrt(float(shape.head_size))};
  int kv_budget = Batch::kDense;

  Problem(int heads, int kv_heads, int head_size, int tokens)
      : shape{heads, kv_heads, head_size, {}},
        qkv(gaussian(tokens, (heads + 2 * kv_heads) * head_size)) {}

  float* query(int token, int head) { return &qkv[token][head * shape.head_size]; }
  float* key(int token, int kv_head) { return query(token, shape.heads + kv_head); }
  float* value(int token, int kv_head) { return key(token, shape.kv_heads + kv_head); }
};

// Attends in chunks, over pages in reverse order that start out full of NaN.
Table attend(const Subject& subject, const Problem& problem, int chunk, int threads) {
  const int tokens = problem.qkv.size(), page_count = divide_up(tokens, kPageTokens);
  Runtime runtime(subject.isa, threads);
  runtime.matrix_unit = subject.unit;
  AttentionShape shape = problem.shape;
  shape.dtype = subject.dtype;
  PagedAttention attention(runtime, {{2, 1, 70, Dtype::kFp16}, shape}, page_count);
  std::ranges::fill(attention.memory(), byte{0xff});
  std::vector<int32_t> pages(page_count);
  std::iota(pages.rbegin(), pages.rend(), 0);

  const OwnedRows qkv(problem.qkv), out(tokens, attention.query_width(1));
  for (int start = 0; start < tokens; start += chunk) {
    const int count = std::min(chunk, tokens - start);
    const int stored = shape.policy.evicts ? std::min(start, problem.kv_budget) : start;
    std::vector<int32_t> rows(count), positions(count), kv_budget(count, problem.kv_budget), slots;
    std::iota(rows.begin(), rows.end(), 0);
    std::iota(positions.begin(), positions.end(), start);
    for (int i = stored; i < stored + count; ++i) {
      slots.push_back(pages[i / kPageTokens] * kPageTokens + i % kPageTokens);
    }
    const int32_t query_start_loc[] = {0, count}, lengths[] = {stored + count};
    const int32_t page_starts[] = {0, page_count};
    const Batch batch{rows,        positions, slots, query_start_loc, lengths,
                      page_starts, pages,     rows,  kv_budget};
    attention.check(batch);
    attention.apply(batch, 1, qkv.slice(start, count), {}, problem.scoring, rows,
                    out.slice(start, count));
  }
  return out.table();
}

// Each head's error is measured against the length that its output would have had if no values
// cancelled: sqrt(sum of p^2 |v|^2) for independent ones, or its own if they are aligned.
void expect_attention(const Subject& subject, Problem& problem, const Table& got) {
  const double bound = subject.dtype == Dtype::kInt8 ? 0.06 : 4 * subject.rounding() + 1e-5;
  const int size = problem.shape.head_size, group = problem.shape.heads / problem.shape.kv_heads;
  auto dot = [&](const float* a, const float* b) {
    return std::inner_product(a, a + size, b, 0.0, std::plus(), std::multiplies<double>());
  };
  for (int token = 0; token < std::ssize(got); ++token) {
    const int edge = token % kPageTokens;
    if (edge > 1 && edge < kPageTokens - 1 && token % 11 && token + 1 < std::ssize(got)) continue;
    for (int head = 0; head < problem.shape.heads; ++head) {
      std::vector<double> weights(token + 1, -INFINITY), exact(size);
      for (int i = std::max(0, token + 1 - problem.scoring.window); i <= token; ++i) {
        weights[i] =
            dot(problem.query(token, head), problem.key(i, head / group)) * problem.scoring.scale;
      }
      const double top = std::ranges::max(weights);
      double total = 0, spread = 0, error = 0, length = 0;
      for (double& weight : weights) total += weight = std::exp(weight - top);
      for (int i = 0; i <= token; ++i) {
        const float* value = problem.value(i, head / group);
        for (int k = 0; k < size; ++k) exact[k] += weights[i] / total * value[k];
        spread += std::pow(weights[i] / total, 2) * dot(value, value);
      }
      for (int k = 0; k < size; ++k) {
        error += std::pow(got[token][head * size + k] - exact[k], 2), length += exact[k] * exact[k];
      }
      expect_near(std::sqrt(error), 0, bound * std::sqrt(std::max(spread, length)) + 1e-20,
                  "token " + std::to_string(token) + ", head " + std::to_string(head));
    }
  }
}

void test_random(const Subject& subject, Problem problem) {
  const Table whole = attend(subject, problem, problem.qkv.size(), 1);
  expect_attention(subject, problem, whole);
  expect(attend(subject, problem, 1, 2) == whole, "decoding differs from prefill");
  expect(attend(subject, problem, 37, 3) == whole, "chunks change the result");
}

void test_window(const Subject& subject, int window) {
  Problem problem(1, 1, 64, 330);
  problem.scoring.window = window;
  test_random(subject, problem);
}

// Equal scores over values of +-127 throughout make the largest integer sums there are.
void test_equal_scores(const Subject& subject, float value) {
  Problem problem(1, 1, 64, 130);
  const Floats row = unrotate(Floats(64, value));
  for (int token = 0; token < 130; ++token) {
    std::fill_n(problem.query(token, 0), 64, 0.0f);
    std::ranges::copy(row, problem.value(token, 0));
  }
  expect_attention(subject, problem, attend(subject, problem, 130, 1));
}

// One key outscores the rest by thousands, so whole pages and segments underflow.
Problem with_winner(Problem problem, int winner) {
  for (int head = 0; head < problem.shape.heads; ++head) {
    for (int token = winner; token < std::ssize(problem.qkv); ++token)
      problem.query(token, head)[0] = 300;
  }
  problem.key(winner, 0)[0] = 300;
  return problem;
}

void test_one_winner(const Subject& subject, int winner) {
  Problem problem = with_winner(Problem(1, 1, 64, 270), winner);
  expect_attention(subject, problem, attend(subject, problem, 270, 1));
}

void test_sparse(const Subject& subject, Problem problem, Policy policy, int kv_budget, int chunk) {
  problem.shape.policy = policy, problem.kv_budget = kv_budget;
  const int size = problem.shape.head_size;
  if (policy.sketched && policy.sketched < size) {  // the first dimensions, as they are
    problem.scoring.basis.resize(problem.shape.kv_heads * size * policy.sketched + kBlock);
    for (int i = 0; i < policy.sketched; ++i) problem.scoring.basis[i * (policy.sketched + 1)] = 1;
  }
  expect_attention(subject, problem, attend(subject, problem, chunk, 2));
}

// Whatever keeps every token, or else the only one that matters, is dense attention.
void test_sparse(const Subject& subject) {
  for (int kv_budget : {Batch::kDense, 999}) {
    test_sparse(subject, Problem(10, 2, 80, 14), {.sketched = 80, .scored = 80}, kv_budget, 9);
  }
  const Problem late = with_winner(Problem(2, 1, 20, 135), 5);
  test_sparse(subject, late, {.keep_first = 1, .keep_last = 2, .sketched = 3, .scored = 3}, 6, 37);
  test_sparse(subject, late, {.sketched = 20, .scored = 2}, 6, 135);
  test_sparse(subject, late, {.keep_last = 2, .evicts = true}, 6, 70);
  test_sparse(subject, with_winner(Problem(1, 1, 64, 400), 70), {.coverage = 0.5}, Batch::kByBlocks,
              300);
}

void test_choose(const Subject& subject) {
  std::mt19937 random(1);
  for (int count : {1, 63, 64, 300}) {
    for (uint32_t spread : {1u, 7u, UINT32_MAX}) {
      std::vector<int32_t> keys(count + kBlock), best(count);
      std::generate_n(keys.begin(), count, [&] { return INT32_MAX - random() % spread; });
      std::iota(best.begin(), best.end(), 0);
      std::ranges::stable_sort(best, std::greater(), [&](int i) { return keys[i]; });
      best.resize(1 + random() % count);
      std::ranges::sort(best);
      std::vector<int32_t> chosen(best.size());
      choose_largest(kernels_for(subject.isa), keys.data(), count, best.size(), chosen.data());
      expect(chosen == best, "the largest keys were not chosen");
    }
  }
}

}  // namespace

// The first chunk makes small blocks of queries. The second has one query, whose heads are split.
void test_attention_on_many_threads(const Subject& subject) {
  const Problem problem(5, 1, 64, 261);
  const Table alone = attend(subject, problem, 261, 1);
  for (int threads : {33, 96}) {
    expect(attend(subject, problem, 260, threads) == alone, "threads change attention");
  }
  const Problem in_two_parts(2, 2, 64, 401);
  expect(attend(subject, in_two_parts, 401, 3) == attend(subject, in_two_parts, 401, 1),
         "dividing a chunk's queries changes attention");
}

void test_attention_on_unit(const Subject& subject) {
  auto expect_same = [&](const Problem& problem, int chunk, int threads) {
    expect(attend(subject, problem, chunk, threads) ==
               attend({subject.isa, subject.dtype}, problem, chunk, 1),
           "the unit changes attention");
  };
  expect_same(Problem(3, 1, 64, 270), 270, 1);
  expect_same(Problem(14, 2, 80, 70), 37, 3);  // blocks that are not whole tiles
  expect_same(Problem(50, 1, 192, 3), 1, 1);   // decoding, with enough heads for a tile
  expect_same(with_winner(Problem(1, 1, 64, 270), 260), 270, 33);
  Problem windowed(1, 1, 64, 330);
  windowed.scoring.window = 41, windowed.scoring.cap = 2;
  expect_same(windowed, 100, 2);
  Problem by_blocks = with_winner(Problem(1, 1, 64, 400), 70);
  by_blocks.shape.policy = {.coverage = 0.5}, by_blocks.kv_budget = Batch::kByBlocks;
  expect_same(by_blocks, 300, 2);
  for (float value : {1.0f, -1.0f}) test_equal_scores(subject, value);
}

void test_attention(const Subject& subject) {
  test_random(subject, Problem(1, 1, 64, 530));
  test_random(subject, Problem(3, 1, 64, 259));
  test_random(subject, Problem(4, 2, 20, 66));
  test_random(subject, Problem(2, 2, 80, 33));
  test_random(subject, Problem(50, 1, 128, 3));
  for (int window : {1, 41}) test_window(subject, window);
  for (float value : {1.0f, -1.0f, 0.0f}) test_equal_scores(subject, value);
  for (int winner : {0, 260}) test_one_winner(subject, winner);
  test_sparse(subject);
  test_choose(subject);
}

}  // namespace headstart::test
