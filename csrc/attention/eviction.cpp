// H2O. Every head keeps the same number of tokens, though not the same ones, packed into the first
// slots of its sequence. Their order is lost, but attention does not depend on it.
#include <bit>

#include "attention/passes.h"

namespace headstart {
namespace {

constexpr int kTalliedRows = 12;  // whose scores for a segment stay in the first-level cache

struct HeadRun {
  Queries queries;  // of one sequence
  int kv_head;
  size_t first_row;  // among all the encoded queries
};

// Flash attention leaves no probabilities behind, so the scores are computed a second time.
void sum_attention(const LayerStep& step, const LayerPages& pages, const HeadRun& run, int segment,
                   const byte* encoded, const float* log_totals) {
  const Kernels& kernels = step.runtime.kernels;
  const int group = step.shape.group(), rows = run.queries.size() * group;
  const int first_key = segment * kSegmentTokens;
  const int keys = std::min(run.queries.back().visible - first_key, kSegmentTokens);
  const int width = round_up(keys, kPageTokens);
  auto page = [&](int key) {
    return pages.of(run.queries[0].sequence, (first_key + key) / kPageTokens, run.kv_head);
  };

  alignas(64) float terms[1 + kTalliedRows][kSegmentTokens], ones[1 + kTalliedRows];
  float* received = terms[0];
  auto* scores = terms + 1;
  std::fill_n(received, width, 0.0f), std::ranges::fill(ones, 1.0f);
  PrefetchQueue none;
  for (int first = 0; first < rows; first += kTalliedRows) {
    const int count = std::min(kTalliedRows, rows - first);
    if (run.queries[(first + count - 1) / group].visible <= first_key) continue;
    for (int key = 0; key < width; key += kPageTokens) {
      step.score(encoded + (run.first_row + first) * step.query_stride(), count, page(key),
                 scores[0] + key, kSegmentTokens);
    }
    for (int r = 0; r < count; ++r) {
      const Query& query = run.queries[(first + r) / group];
      const int head = run.kv_head * group + (first + r) % group;
      const int before = std::max(0, query.visible - step.scoring.window);
      std::fill_n(scores[r], std::clamp(before - first_key, 0, width), kMasked);
      std::fill(scores[r] + std::clamp(query.visible - first_key, 0, width), scores[r] + width,
                kMasked);
      kernels.exponentiate(scores[r], width, log_totals[query.out_row * step.shape.heads + head],
                           false, none);
    }
    kernels.add_rows(received, kSegmentTokens, ones, 1 + count, width, none);
  }
  for (int key = 0; key < width; key += kPageTokens) {
    float* totals = step.layout.attention_received(page(key));
    for (int slot = 0; slot < kPageTokens; ++slot) totals[slot] += received[key + slot];
  }
}

void evict(const LayerStep& step, const LayerPages& pages, const Query& last, int kv_head,
           int32_t* worth, int32_t* survivors) {
  const HeadLayout& layout = step.layout;
  const Policy& policy = step.shape.policy;
  const int stored = last.visible, kept = step.batch.kv_budget_of(last.row);
  const int newest = step.batch.positions[last.row];
  auto page = [&](int slot) { return pages.of(last.sequence, slot / kPageTokens, kv_head); };
  auto position = [&](int slot) -> int32_t& {
    return layout.positions(page(slot))[slot % kPageTokens];
  };
  auto received = [&](int slot) -> float& {
    return layout.attention_received(page(slot))[slot % kPageTokens];
  };

  for (int slot = 0; slot < stored; ++slot) {
    const int age = newest - position(slot);
    const bool always = position(slot) < policy.keep_first || age < policy.keep_last;
    // Positive floats are ordered as their bits are.
    const int32_t earned = std::bit_cast<int32_t>(received(slot)) & INT32_MAX;
    worth[slot] = age + 1 >= step.scoring.window ? -1 : always ? INT32_MAX : earned;
  }
  choose_largest(step.runtime.kernels, worth, stored, kept, survivors);

  const int32_t *staying = survivors, *moving = survivors + kept;
  for (int slot = 0; slot < kept; ++slot) {
    if (*staying == slot) {
      ++staying;
      continue;
    }
    const int from = *--moving;
    layout.copy(layout.in_panels(page(from), from % kPageTokens),
                layout.in_panels(page(slot), slot % kPageTokens));
    position(slot) = position(from), received(slot) = received(from);
  }
}

}  // namespace

void sum_and_evict(const LayerStep& step, const LayerPages& pages, Queries queries,
                   const float* log_totals) {
  Runtime& runtime = step.runtime;
  const int group = step.shape.group(), max_stored = max_visible(queries);
  std::vector<HeadRun> runs;
  std::vector<std::pair<int, int>> segments;
  size_t rows = 0;
  while (!queries.empty()) {
    const Queries run = take_run(queries, same_sequence);
    for (int kv_head = 0; kv_head < step.shape.kv_heads; ++kv_head, rows += run.size() * group) {
      for (int i = 0; i * kSegmentTokens < run.back().visible; ++i)
        segments.emplace_back(runs.size(), i);
      runs.push_back({run, kv_head, rows});
    }
  }

  struct Room {
    float* spare;
    int32_t *worth, *survivors;
  };
  const auto rooms = Arena::for_workers(runtime, [&](Arena& arena) {
    return Room{arena.take<float>(step.layout.depth), arena.take<int32_t>(max_stored + kBlock),
                arena.take<int32_t>(max_stored)};
  });
  byte* encoded = runtime.encoded_rows.reserve<byte>(rows * step.query_stride());
  runtime.pool.run(runs.size(), [&](int task, int worker) {
    const auto& [run, kv_head, first_row] = runs[task];
    for (size_t row = 0; row < run.size() * group; ++row) {
      step.encode_query(run[row / group], kv_head * group + row % group, rooms[worker].spare,
                        encoded + (first_row + row) * step.query_stride());
    }
  });
  runtime.pool.run(segments.size(), [&](int task, int) {
    sum_attention(step, pages, runs[segments[task].first], segments[task].second, encoded,
                  log_totals);
  });
  runtime.pool.run(runs.size(), [&](int task, int worker) {
    const Query& last = runs[task].queries.back();
    const int kept = step.batch.kv_budget_of(last.row);
    if (kept > 0 && kept < last.visible) {
      evict(step, pages, last, runs[task].kv_head, rooms[worker].worth, rooms[worker].survivors);
    }
  });
}

}  // namespace headstart
