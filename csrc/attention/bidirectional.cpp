#include "attention/bidirectional.h"

#include <numbers>
#include <utility>

namespace headstart {
namespace {

// Each task quantizes its head's keys and values, which costs little beside this many queries.
constexpr int kTaskQueries = 256;

struct TextRun {
  int text, first_query, end_query;
};

}  // namespace

void BidirectionalAttention::apply(Runtime& runtime, const Batch& batch, const Rows& qkv,
                                   const Rows& out) const {
  const Batch::Ints starts = batch.query_start_loc;
  const int texts = static_cast<int>(starts.size()) - 1;
  require(texts > 0 && starts[0] == 0 && starts.back() == qkv.count && qkv.width == 3 * width() &&
              out.width == width() && out.count == (first_only ? texts : qkv.count),
          "the rows do not fit the heads");
  std::vector<TextRun> runs;
  int longest = 0;
  for (int text = 0; text < texts; ++text) {
    const int length = starts[text + 1] - starts[text], queries = first_only ? 1 : length;
    require(length > 0 && (bias.empty() || length + kPanel <= reach()), "a text is out of range");
    longest = std::max(longest, length);
    for (int first = 0; first < queries; first += kTaskQueries) {
      runs.push_back({text, first, std::min(queries, first + kTaskQueries)});
    }
  }

  const size_t tokens = round_up(longest, kPanel), size = round_up(head_size, 2 * kPanel);
  const size_t quantized_floats = tokens * size / sizeof(float);
  const size_t room = (size + tokens) * kTextQueries + 2 * quantized_floats + size + 2 * tokens;
  const auto scratch = runtime.partials.reserve_each<float>(runtime.pool.size(), room);
  runtime.pool.run(static_cast<int>(runs.size()) * heads, [&](int task, int worker) {
    const auto [text, first_query, end_query] = runs[task / heads];
    const int head = task % heads, column = head * head_size;
    const float* queries = qkv[starts[text]] + column;
    auto take = [next = scratch[worker]](size_t floats) mutable {
      return std::exchange(next, next + floats);
    };
    runtime.kernels.attend_text({
        .queries = queries,
        .keys = queries + width(),
        .values = queries + 2 * width(),
        .stride = qkv.stride,
        .length = starts[text + 1] - starts[text],
        .size = head_size,
        .first_query = first_query,
        .end_query = end_query,
        .scale = scale * std::numbers::log2e_v<float>,
        .bias = bias.empty() ? nullptr : bias.data() + head * (2 * reach() + 1) + reach(),
        .quantized = quantized,
        .out = out[first_only ? text : starts[text]] + column,
        .out_stride = out.stride,
        .padded_size = static_cast<int>(size),
        .columns = take(size * kTextQueries),
        .scores = take(tokens * kTextQueries),
        .quantized_keys = take(quantized_floats),
        .quantized_values = take(quantized_floats),
        .key_steps = take(size),
        .value_log_scales = take(tokens),
        .value_factors = take(tokens),
    });
  });
}

}  // namespace headstart
