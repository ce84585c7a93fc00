#include "attention/paged.h"

namespace headstart {
namespace {

void store_token(const LayerStep& step, const LayerPages& pages, int row, int kv_head,
                 float* spare) {
  const HeadLayout& layout = step.layout;
  byte* page = pages.at(step.batch.slot_mapping[row] / kPageTokens, kv_head);
  const int slot = step.batch.slot_mapping[row] % kPageTokens;
  float *key = spare, *value = spare + layout.depth;
  step.load_key(row, kv_head, key);
  step.load_value(row, kv_head, value);
  layout.format.store_token(key, value, layout.depth, page, slot);
  if (!step.shape.policy.evicts) return;
  layout.attention_received(page)[slot] = 0;
  layout.positions(page)[slot] = step.batch.positions[row];
}

}  // namespace

size_t PagedAttention::page_bytes(const Runtime& runtime,
                                  const std::vector<AttentionShape>& shapes) {
  require(!shapes.empty(), "no layer has attention");
  size_t bytes = 0;
  for (const AttentionShape& shape : shapes) {
    require(shape.heads > 0 && shape.kv_heads > 0 && shape.head_size > 0 &&
                shape.heads % shape.kv_heads == 0,
            "the heads do not form whole groups");
    const Policy& policy = shape.policy;
    require(std::min({policy.keep_first, policy.keep_last, policy.scored}) >= 0 &&
                policy.scored <= policy.sketched && policy.sketched <= shape.head_size &&
                (!policy.sketched || (policy.scored && !policy.evicts)),
            "the policy is out of range");
    bytes += HeadLayout(runtime, shape).bytes * shape.kv_heads;
  }
  return bytes;
}

std::vector<size_t> PagedAttention::group_bytes(const Runtime& runtime,
                                                const std::vector<AttentionShape>& shapes,
                                                const std::vector<int>& groups) {
  if (groups.empty()) return {page_bytes(runtime, shapes)};
  require(groups.size() == shapes.size() && std::ranges::min(groups) == 0,
          "the groups do not fit the layers");
  std::vector<size_t> bytes(std::ranges::max(groups) + 1);
  for (size_t i = 0; i < shapes.size(); ++i) bytes[groups[i]] += page_bytes(runtime, {shapes[i]});
  return bytes;
}

PagedAttention::PagedAttention(Runtime& runtime, const std::vector<AttentionShape>& shapes,
                               int pages, const std::vector<int>& groups)
    : runtime_(runtime),
      pages_(pages),
      group_bytes_(group_bytes(runtime, shapes, groups)),
      page_bytes_(std::ranges::max(group_bytes_)),
      store_(pages * page_bytes_) {
  std::vector<size_t> offsets(group_bytes_.size());
  for (const AttentionShape& shape : shapes) {
    const int group = groups.empty() ? 0 : groups[layers_.size()];
    layers_.push_back({shape, HeadLayout(runtime, shape), group, offsets[group]});
    offsets[group] += shape.kv_heads * layers_.back().layout.bytes;
  }
}

int PagedAttention::query_width(int layer) const {
  const AttentionShape& shape = layers_.at(layer).shape;
  return shape.heads * shape.head_size;
}

void PagedAttention::check(const Batch& batch) const {
  const size_t sequences = batch.seq_lens.size(), groups = group_bytes_.size();
  const size_t tables = groups * sequences;
  require(batch.query_start_loc.size() == sequences + 1 && batch.page_starts.size() == tables + 1 &&
              batch.query_start_loc[0] == 0 && batch.query_start_loc.back() == batch.size() &&
              batch.page_starts[0] == 0 && batch.page_starts.back() == std::ssize(batch.pages) &&
              batch.slot_mapping.size() == groups * batch.tokens.size() &&
              (batch.first_pages.empty() || batch.first_pages.size() == tables) &&
              (batch.kv_budget.empty() || batch.kv_budget.size() == batch.tokens.size()),
          "the batch's arrays disagree in size");
  for (size_t table = 0; table < tables; ++table) {
    const size_t i = table % sequences;
    const int rows = batch.query_start_loc[i + 1] - batch.query_start_loc[i];
    const int first = batch.first_pages.empty() ? 0 : batch.first_pages[table];
    const int end = divide_up(batch.seq_lens[i], kPageTokens);
    require(rows > 0 && rows <= batch.seq_lens[i] && first >= 0 && first < end &&
                end - first <= batch.page_starts[table + 1] - batch.page_starts[table],
            "a sequence does not fit its pages");
  }
  for (int page : batch.pages) require(page >= 0 && page < pages_, "a page is out of range");
  for (int slot : batch.slot_mapping) {
    require(slot >= 0 && slot / kPageTokens < pages_, "a slot is out of range");
  }
}

void PagedAttention::check(const LayerStep& step) const {
  const AttentionShape& shape = step.shape;
  const Scoring& scoring = step.scoring;
  const bool fits =
      step.has_only_queries()
          ? step.qkv.count == step.out.count && !shape.policy.sketched && !shape.policy.evicts
          : step.qkv.count == step.batch.size() &&
                step.qkv.width == (shape.heads + 2 * shape.kv_heads) * shape.head_size;
  require(fits && scoring.window > 0 && step.cos_sin.width <= shape.head_size,
          "the rows do not fit the heads");
  const int sketched = shape.policy.sketched;
  require((scoring.sinks.empty() || std::ssize(scoring.sinks) == shape.heads) &&
              scoring.growth_period > 0,
          "the scoring does not fit the heads");
  require(!(sketched || shape.policy.evicts) || (scoring.sinks.empty() && !scoring.cap),
          "sparse decode has neither sinks nor a cap");
  const bool is_plain = !sketched || sketched == shape.head_size;
  require(scoring.basis.empty()
              ? is_plain
              : std::ssize(scoring.basis) == shape.kv_heads * shape.head_size * sketched + kBlock,
          "the basis does not fit the heads");
  require(
      bool(scoring.ranker) == shape.policy.ranks_outside &&
          (!scoring.ranker || (shape.policy.scored == shape.head_size && scoring.basis.empty())),
      "a ranker needs whole keys");
  const Batch& batch = step.batch;
  for (size_t i = 0; i < batch.first_pages.size(); ++i) {
    const int start = batch.seq_lens[i] - (batch.query_start_loc[i + 1] - batch.query_start_loc[i]);
    require(batch.first_pages[i] <= std::max(0, start + 1 - scoring.window) / kPageTokens,
            "a page within the window was freed");
  }
}

void PagedAttention::apply(const Batch& whole, int layer, const Rows& qkv, const Rows& cos_sin,
                           const Scoring& scoring, Batch::Ints query_rows, const Rows& out) {
  require(out.count == std::ssize(query_rows), "the output does not fit the queries");
  const auto& [shape, layout, group, offset] = layers_.at(layer);
  const Batch batch = whole.for_group(group);
  const LayerStep step{runtime_, shape, layout, scoring, batch, qkv, cos_sin, out};
  check(step);
  const LayerPages pages{store_.data() + offset, page_bytes_, layout.bytes,
                         batch.page_starts,      batch.pages, batch.first_pages};
  const bool has_rows = shape.policy.sketched, evicts = shape.policy.evicts;
  if (!step.has_only_queries()) has_rows ? store_rows(step, pages) : store_panels(step, pages);

  sort_queries(step, query_rows);
  if (!selective_.empty()) attend_selectively(step, pages, selective_, stage_seconds_);
  if (unranked_.empty()) return;
  const LayerPages panels =
      has_rows ? as_panels(step, pages, unranked_, copies_, copied_numbers_) : pages;
  float* log_totals = evicts ? log_totals_.reserve<float>(out.count * shape.heads) : nullptr;
  if (!by_blocks_.empty()) attend_by_blocks(step, panels, by_blocks_);
  if (!dense_.empty()) attend_densely(step, panels, dense_, log_totals);
  if (evicts) sum_and_evict(step, pages, dense_, log_totals);
}

// A panel's tokens share cache lines, so where threads need more tasks, they divide the heads.
void PagedAttention::store_panels(const LayerStep& step, const LayerPages& pages) const {
  constexpr int kTasksPerThread = 4, kMinTaskVectors = 16;
  const int rows = step.batch.size(), kv_heads = step.shape.kv_heads,
            threads = runtime_.pool.size();
  const int runs = divide_up(rows, kPanel);
  const int heads = std::max(divide_up(kMinTaskVectors, std::clamp(rows, 1, kPanel)),
                             divide_up(kv_heads * runs, kTasksPerThread * threads));
  const int parts = divide_up(kv_heads, heads);
  const auto spare = runtime_.spare_rows.reserve_each<float>(threads, 2 * step.layout.depth);
  runtime_.pool.run(runs * parts, [&](int task, int worker) {
    const int first_row = task / parts * kPanel, first_head = task % parts * heads;
    const int count = std::min(heads, kv_heads - first_head);
    for (int row = first_row; row < std::min(rows, first_row + kPanel); ++row) {
      step.prefetch_keys_after(row, first_head, count);
      for (int i = 0; i < count; ++i) store_token(step, pages, row, first_head + i, spare[worker]);
    }
  });
}

void PagedAttention::sort_queries(const LayerStep& step, Batch::Ints query_rows) {
  for (auto* queries : {&unranked_, &dense_, &by_blocks_, &selective_}) queries->clear();
  const AttentionShape& shape = step.shape;
  const Batch& batch = step.batch;
  int sequence = 0, out_row = 0;
  for (int row : query_rows) {
    while (row >= batch.query_start_loc[sequence + 1]) ++sequence;
    const int visible = batch.seq_lens[sequence] - (batch.query_start_loc[sequence + 1] - 1 - row);
    const Query query{sequence, row, out_row++, visible};
    const int kv_budget = batch.kv_budget_of(row);
    if (kv_budget > 0 && shape.policy.sketched) {
      selective_.push_back(query);
      continue;
    }
    // A window already skips what it can, and eviction needs every score.
    const bool may_skip = visible <= step.scoring.window && !shape.policy.evicts;
    (kv_budget == Batch::kByBlocks && may_skip ? by_blocks_ : dense_).push_back(query);
    unranked_.push_back(query);
  }
}

std::map<std::string, double> PagedAttention::take_stages() {
  static constexpr const char* kNames[kStages] = {
      "projection", "approximate scores", "selection", "exact scores", "softmax", "values"};
  std::map<std::string, double> totals;
  for (const StageSeconds& seconds : stage_seconds_) {
    for (int stage = 0; stage < kStages; ++stage) totals[kNames[stage]] += seconds[stage];
  }
  stage_seconds_.assign(runtime_.pool.size(), {});
  return totals;
}

}  // namespace headstart
