#include "plan.h"

#include <cmath>
#include <numeric>
#include <utility>

namespace headstart {
namespace {

// Longer than Python takes between two steps. The end of a request then wastes no more than this.
constexpr double kMaxSecondsAhead = 0.02;
// Up to this many rows, threads divide a matrix by columns, so each one's weights are known ahead.
constexpr int kFewRows = 32;
constexpr int kLogitsRows = 48;  // at a time, since the rows of a large vocabulary are 1 MB each

bool all_below(Batch::Ints values, int limit) {
  return std::ranges::all_of(values, [=](int value) { return value >= 0 && value < limit; });
}

}  // namespace

Plan::Plan(std::shared_ptr<Runtime> runtime, const std::vector<AttentionShape>& shapes, int pages,
           const std::vector<int>& groups)
    : runtime_(std::move(runtime)), attention_(std::in_place, *runtime_, shapes, pages, groups) {}

Plan::Plan(std::shared_ptr<Runtime> runtime) : runtime_(std::move(runtime)) {}

// Python holds the GIL here, so this must not wait for another model's step. Whoever runs that step
// has stopped the background job. A forked child has no workers to wait for.
Plan::~Plan() {
  while (runtime_->pool.has_background() && getpid() == process_) {
    if (const std::unique_lock held{runtime_->mutex, std::try_to_lock}) {
      runtime_->pool.stop_background();
    }
  }
}

void Plan::add(std::string name, std::function<void(const Batch&)> run) {
  ops_.push_back({std::move(name), std::move(run)});
}

void Plan::expect(const Matrix& matrix) {
  for (auto op = ops_.rbegin(); op != ops_.rend() && op->next_weights.empty(); ++op) {
    op->next_weights = matrix.panels();
  }
}

const Rows& Plan::resize(int buffer, int count, int width) {
  Buffer& chosen = buffers_[buffer];
  return chosen.rows = Rows::in(chosen.memory, count, width);
}

Norm Plan::own_copy(const std::optional<NormWeights>& norm, int width) {
  if (!norm) return {};
  auto padded = [&](const std::vector<float>& values) {
    require(std::ssize(values) == width, "the norm does not fit the matrix");
    std::vector<float>& copy = norm_vectors_.emplace_back(values);
    copy.resize(round_up(width, kBlock));
    return copy.data();
  };
  return {padded(norm->gain), norm->bias.empty() ? nullptr : padded(norm->bias), norm->epsilon,
          norm->centered};
}

void Plan::add_embed(Tensor table, bool by_position, float multiplier, std::optional<int> residual,
                     int out) {
  add("embed", [=, this](const Batch& batch) {
    const Batch::Ints indices = by_position ? batch.positions : batch.tokens;
    require(all_below(indices, table.rows), "a token or position is out of range");
    require(!residual || rows(*residual).width == table.width, "the rows do not fit the table");
    const Rows& x = resize(out, batch.size(), table.width);
    runtime_->for_each_row(x.count, 0, [&](int row, float*) {
      runtime_->kernels.widen(table[indices[row]], table.dtype, x.width, x[row]);
      if (multiplier != 1) std::for_each_n(x[row], x.width, [&](float& v) { v *= multiplier; });
      if (residual) runtime_->kernels.add_scaled(rows(*residual)[row], 1, x.width, x[row]);
    });
  });
}

// Computed for each step and shared by its layers: a table for 128k positions would take 64 MB.
void Plan::add_cos_sin(std::vector<float> frequencies, float magnitude, int out) {
  add("embed", [=, this](const Batch& batch) {
    const int pairs = static_cast<int>(frequencies.size());
    const Rows& cos_sin = resize(out, batch.size(), 2 * pairs);
    runtime_->for_each_row(cos_sin.count, 0, [&](int row, float*) {
      for (int i = 0; i < pairs; ++i) {
        // Rounded to a float first, as it was when the model was trained.
        const float angle = batch.positions[row] * frequencies[i];
        cos_sin[row][i] = magnitude * std::cos(angle);
        cos_sin[row][pairs + i] = magnitude * std::sin(angle);
      }
    });
  });
}

void Plan::add_linear(const Matrix& matrix, int x, const std::optional<NormWeights>& norm,
                      const Epilogue& epilogue, std::optional<int> residual, int out,
                      Updates updates) {
  for (const auto& [adapter, update] : updates) {
    require(adapter > 0 && update && update->layout() == matrix.layout(),
            "the update does not fit the matrix");
  }
  const std::string name =
      "linear " + std::to_string(matrix.inputs()) + "x" + std::to_string(matrix.outputs());
  expect(matrix);
  add(name, [=, this, kept = own_copy(norm, matrix.inputs())](const Batch& batch) {
    matrix.apply(rows(x), kept, epilogue, residual ? &rows(*residual) : nullptr,
                 resize(out, rows(x).count, matrix.outputs()),
                 updates_of_rows(updates, rows(x).count), batch.precise);
  });
}

// An op's rows are all the tokens or, after the last layer has stored its part, the output rows.
std::span<const Update* const> Plan::updates_of_rows(const Updates& updates, int count) {
  row_updates_.clear();
  if (updates.empty()) return {};
  for (int adapter : count == std::ssize(all_rows_) ? token_adapters_ : output_adapters_) {
    const auto found = updates.find(adapter);
    row_updates_.push_back(found == updates.end() ? nullptr : &found->second->update());
  }
  return row_updates_;
}

void Plan::note_adapters(const Batch& batch) {
  token_adapters_.clear(), output_adapters_.clear();
  if (std::ranges::none_of(batch.adapters, std::identity())) return;
  require(attention_ && std::ssize(batch.adapters) == batch.sequences(),
          "the batch's arrays disagree in size");
  for (int row : all_rows_) token_adapters_.push_back(batch.adapters[batch.sequence_of(row)]);
  for (int row : batch.output_rows) output_adapters_.push_back(token_adapters_[row]);
}

void Plan::add_experts(Experts experts, int x, const std::optional<NormWeights>& norm, int logits,
                       std::optional<int> residual, int out) {
  experts.check();
  add("experts", [=, this, kept = own_copy(norm, experts.ins[0].inputs())](const Batch&) {
    experts.apply(*runtime_, rows(x), kept, rows(logits), residual ? &rows(*residual) : nullptr,
                  resize(out, rows(x).count, experts.outs[0].outputs()));
  });
}

void Plan::add_norm(int x, const std::vector<NormWeights>& norms, std::optional<int> residual,
                    int out) {
  std::vector<std::pair<Norm, int>> parts;
  int covered = 0;
  for (const NormWeights& norm : norms) {
    const int width = static_cast<int>(norm.gain.size());
    parts.emplace_back(own_copy(norm, width), width);
    covered += width;
  }
  add("norm", [=, this](const Batch&) {
    const Rows& from = rows(x);
    require(covered <= from.width && (!residual || (rows(*residual).width == from.width &&
                                                    rows(*residual).count == from.count)),
            "the norms do not fit the rows");
    const Rows& to = resize(out, from.count, from.width);
    runtime_->for_each_row(to.count, to.width, [&](int row, float* spare) {
      if (parts.size() == 1 && covered == to.width) {
        runtime_->kernels.normalize(from[row], covered, parts[0].first, to[row]);
      } else {
        int column = 0;
        for (const auto& [norm, width] : parts) {
          runtime_->kernels.normalize(from[row] + column, width, norm, spare);
          std::copy_n(spare, width, to[row] + column);
          column += width;
        }
        std::copy(from[row] + covered, from[row] + from.width, to[row] + covered);
      }
      if (residual) runtime_->kernels.add_scaled(rows(*residual)[row], 1, to.width, to[row]);
    });
  });
}

void Plan::add_attend(int layer, int qkv, std::optional<int> cos_sin, Scoring scoring,
                      bool outputs_only, int out) {
  require(attention_.has_value(), "the plan has no KV cache");
  add("attention", [=, this](const Batch& batch) {
    const Batch::Ints queries = outputs_only ? batch.output_rows : all_rows_;
    const int count = static_cast<int>(queries.size());
    attention_->apply(batch, layer, rows(qkv), cos_sin ? rows(*cos_sin) : Rows{}, scoring, queries,
                      resize(out, count, attention_->query_width(layer)));
  });
}

void Plan::add_attend_bidirectionally(int qkv, BidirectionalAttention attention, int out) {
  require(attention.heads > 0 && attention.head_size > 0, "the heads are out of range");
  add("attention", [=, this](const Batch& batch) {
    const int count = attention.first_only ? std::ssize(batch.output_rows) : batch.size();
    attention.apply(*runtime_, batch, rows(qkv), resize(out, count, attention.width()));
  });
}

States Plan::states_of(const Batch& batch, size_t size) const {
  return States(batch, pages(), attention_->page_bytes(), size);
}

void Plan::add_convolve(int x, Convolution convolution, int out) {
  require(attention_.has_value(), "the plan has no pages");
  add("convolution", [=, this](const Batch& batch) {
    convolution.apply(*runtime_, batch, states_of(batch, convolution.state_end()), rows(x),
                      resize(out, batch.size(), convolution.width));
  });
}

void Plan::add_delta_rule(int qkv, int gates, DeltaRule rule, int out) {
  require(attention_.has_value(), "the plan has no pages");
  add("delta rule", [=, this](const Batch& batch) {
    rule.apply(*runtime_, batch, states_of(batch, rule.state_end()), rows(qkv), rows(gates),
               resize(out, batch.size(), rule.width()));
  });
}

void Plan::add_multiply(int x, float factor, std::optional<int> by, int first, int out) {
  add("multiply", [=, this](const Batch&) {
    const Rows &from = rows(x), &gates = rows(by.value_or(x));
    require(first >= 0 && first + from.width <= gates.width && gates.count == from.count,
            "the rows do not fit each other");
    const Rows& to = resize(out, from.count, from.width);
    runtime_->for_each_row(to.count, 0, [&](int row, float*) {
      const float *a = from[row], *b = gates[row] + first;
      if (by) {
        std::transform(a, a + to.width, b, to[row],
                       [=](float p, float q) { return p * q * factor; });
      } else {
        std::transform(a, a + to.width, to[row], [=](float p) { return p * factor; });
      }
    });
  });
}

void Plan::add_observer(std::vector<int> buffers,
                        std::function<void(const std::vector<Rows>&)> observe) {
  add("observer", [=, this](const Batch&) {
    std::vector<Rows> shown;
    for (int buffer : buffers) shown.push_back(rows(buffer));
    observe(shown);
  });
}

void Plan::add_all_reduce(int x, std::function<void(const Rows&)> sum) {
  add("all-reduce", [=, this](const Batch&) {
    if (rows(x).count > 0) sum(rows(x));
  });
}

void Plan::add_select_outputs(int x, int out) {
  add("embed", [=, this](const Batch& batch) {
    const Rows& all = rows(x);
    require(all.count == batch.size(), "the output rows were already chosen");
    const Rows& kept = resize(out, std::ssize(batch.output_rows), all.width);
    for (int row = 0; row < kept.count; ++row) {
      std::copy_n(all[batch.output_rows[row]], all.width, kept[row]);
    }
  });
}

void Plan::set_head(const Matrix& matrix, int x, const std::optional<NormWeights>& norm,
                    const Epilogue& epilogue) {
  expect(matrix);
  head_ = Head{matrix, x, own_copy(norm, matrix.inputs()), epilogue};
}

void Plan::step(const Batch& batch) {
  check(batch);
  const auto lock = runtime_->lock();
  const size_t first = next_step_.matches(batch) ? next_step_.ops_done : 0;
  next_step_.forget();
  run_ops(batch, first, INFINITY);
  next_step_.follow(batch);
}

std::optional<int> Plan::advance(const Batch& batch, int first, double max_seconds) {
  check(batch);
  const auto lock = runtime_->lock();
  const size_t next = run_ops(batch, first, max_seconds);
  return next < ops_.size() ? std::optional<int>(next) : std::nullopt;
}

void Plan::check(const Batch& batch) const {
  require(batch.positions.size() == batch.tokens.size(), "the batch's arrays disagree in size");
  require(all_below(batch.output_rows, batch.size()) && std::ranges::is_sorted(batch.output_rows),
          "the output rows are out of range or order");
  if (attention_) attention_->check(batch);
}

// Returns the next op.
size_t Plan::run_ops(const Batch& batch, size_t next, double max_seconds) {
  all_rows_.resize(batch.size());
  std::iota(all_rows_.begin(), all_rows_.end(), 0);
  note_adapters(batch);
  while (next < ops_.size()) {
    Op& op = ops_[next++];
    runtime_->pool.expect(batch.size() <= kFewRows ? op.next_weights : std::span<const byte>{});
    const double seconds = seconds_of([&] { op.run(batch); });
    op.seconds += seconds, max_seconds -= seconds;
    if (max_seconds <= 0 || runtime_->pool.is_background_stopping()) break;
  }
  runtime_->pool.expect({});
  return next;
}

void Plan::head(int first_row, const Rows& out) {
  const auto lock = runtime_->lock();
  run_head(first_row, out);
}

void Plan::run_head(int first_row, const Rows& out) {
  require(next_step_.ops_done == 0, "the next step has overwritten the last one's output rows");
  require(head_ && first_row >= 0 && first_row + out.count <= rows(head_->x).count,
          "the last step had no such output rows");
  require(out.stride >= size_t(round_up(out.width, kBlock)), "the logits' rows are too short");
  head_->seconds += seconds_of([&] {
    head_->matrix.apply(rows(head_->x).slice(first_row, out.count), head_->norm, head_->epilogue,
                        nullptr, out);
  });
}

std::vector<int32_t> Plan::sample_and_decode_ahead(std::span<const Draw> draws,
                                                   Batch::Ints kv_budget) {
  const auto lock = runtime_->lock();
  const int count = static_cast<int>(draws.size());
  require(head_ && count == rows(head_->x).count, "the draws do not fit the output rows");
  std::vector<int32_t> tokens(count);
  for (int first = 0; first < count; first += kLogitsRows) {
    const Rows logits = Rows::in(logits_, std::min(kLogitsRows, count - first), vocabulary());
    run_head(first, logits);
    sample_tokens(*runtime_, logits, draws.subspan(first), std::span(tokens).subspan(first));
  }
  begin_next_step(tokens, kv_budget);
  return tokens;
}

void Plan::decode_ahead(Batch::Ints tokens, Batch::Ints kv_budget) {
  const auto lock = runtime_->lock();
  require(next_step_.ops_done == 0, "the next step has already begun");
  begin_next_step(tokens, kv_budget);
}

void Plan::begin_next_step(Batch::Ints tokens, Batch::Ints kv_budget) {
  if (!next_step_.is_predicted()) return;
  next_step_.set_tokens(tokens, kv_budget);
  runtime_->pool.start_background([this] {
    try {
      check(next_step_.batch());
      next_step_.ops_done = run_ops(next_step_.batch(), 0, kMaxSecondsAhead);
    } catch (const std::exception&) {
      // Such as a position beyond the last. If the step is asked for, it will fail again.
    }
  });
}

void Plan::drop_next_step() {
  const auto lock = runtime_->lock();
  next_step_.forget();
}

std::map<std::string, double> Plan::take_profile() {
  const auto lock = runtime_->lock();
  std::map<std::string, double> profile;
  for (Op& op : ops_) profile[op.name] += std::exchange(op.seconds, 0);
  if (head_) profile["head"] = std::exchange(head_->seconds, 0);
  return profile;
}

std::map<std::string, double> Plan::take_stages() {
  const auto lock = runtime_->lock();
  return attention_.value().take_stages();
}

}  // namespace headstart
