#include "recurrent.h"

#include <cmath>
#include <numeric>

namespace headstart {

States::States(const Batch& batch, std::span<byte> pool, size_t page_bytes, size_t size)
    : batch_(batch),
      pool_(reinterpret_cast<float*>(pool.data())),
      page_floats_(page_bytes / sizeof(float)),
      pages_each_(batch.states.size() / std::max<size_t>(1, batch.state_rows.size())),
      by_row_(batch.state_rows.size()) {
  require(std::ssize(by_row_) >= batch.sequences() && pages_each_ * page_floats_ >= size,
          "a sequence has no state, or too small a one");
  for (int page : batch.states) {
    require(page >= 0 && size_t(page) < pool.size() / page_bytes, "a page is out of range");
  }
  for (int row : batch.state_rows) require(row >= 0 && row < batch.size(), "a row is out of range");
  std::iota(by_row_.begin(), by_row_.end(), 0);
  std::ranges::sort(by_row_, {}, [&](int state) { return batch.state_rows[state]; });
}

template <class Copy>
void States::for_pieces(int state, size_t offset, size_t count, Copy copy) const {
  for (size_t done = 0, piece; done < count; done += piece) {
    const size_t index = (offset + done) / page_floats_, within = (offset + done) % page_floats_;
    piece = std::min(count - done, page_floats_ - within);
    copy(pool_ + batch_.states[state * pages_each_ + index] * page_floats_ + within, done, piece);
  }
}

void States::read(int sequence, size_t offset, int count, float* to) const {
  if (batch_.positions[batch_.query_start_loc[sequence]] == 0)
    return void(std::fill_n(to, count, 0));
  for_pieces(sequence, offset, count,
             [=](const float* at, size_t done, size_t size) { std::copy_n(at, size, to + done); });
}

void States::write(int state, size_t offset, int count, const float* from) const {
  for_pieces(state, offset, count,
             [=](float* at, size_t done, size_t size) { std::copy_n(from + done, size, at); });
}

std::span<const int> States::written_by(int sequence) const {
  auto first_of = [&](int index) {
    return std::ranges::lower_bound(by_row_, batch_.query_start_loc[index], {},
                                    [&](int state) { return batch_.state_rows[state]; });
  };
  return {first_of(sequence), first_of(sequence + 1)};
}

Convolution::Convolution(int taps, std::span<const float> given, std::span<const float> bias,
                         bool silu, size_t state_offset)
    : taps(taps), width(given.size() / std::max(taps, 1)), silu(silu), state_offset(state_offset) {
  require(taps > 0 && taps <= kMaxTaps && width > 0 && std::ssize(given) == taps * width &&
              (bias.empty() || std::ssize(bias) == width),
          "the convolution is out of range");
  const size_t stride = round_up(width, kBlock);
  weights.resize((taps + 1) * stride);
  for (int tap = 0; tap < taps; ++tap)
    std::copy_n(&given[tap * width], width, &weights[tap * stride]);
  std::ranges::copy(bias, &weights[taps * stride]);
}

void Convolution::apply(Runtime& runtime, const Batch& batch, const States& states, const Rows& x,
                        const Rows& out) const {
  require(x.width == width && x.count == batch.size(), "the rows do not fit the convolution");
  const int past = taps - 1;
  const Rows earlier = Rows::in(runtime.partials, batch.sequences() * past, width);
  runtime.for_each_row(earlier.count, 0, [&](int i, float*) {
    states.read(i / past, state_offset + size_t(i % past) * width, width, earlier[i]);
  });
  auto input = [&](int sequence, int row) {
    const int index = row - batch.query_start_loc[sequence];
    return index >= 0 ? x[row] : earlier[(sequence + 1) * past + index];
  };
  runtime.for_each_row(x.count, 0, [&](int row, float*) {
    const int sequence = batch.sequence_of(row);
    const float* inputs[kMaxTaps];
    for (int tap = 0; tap < taps; ++tap) inputs[tap] = input(sequence, row - past + tap);
    runtime.kernels.convolve(inputs, taps, weights.data(), width, silu, out[row]);
  });
  runtime.for_each_row(std::ssize(batch.state_rows) * past, 0, [&](int i, float*) {
    const int state = i / past, row = batch.state_rows[state];
    states.write(state, state_offset + size_t(i % past) * width, width,
                 input(batch.sequence_of(row), row + 1 - past + i % past));
  });
}

// The columns of a state are independent, so a task takes a block of them through all the tokens.
void DeltaRule::apply(Runtime& runtime, const Batch& batch, const States& states, const Rows& qkv,
                      const Rows& gates, const Rows& out) const {
  const int keys = key_heads * key_size;
  require(std::min({key_heads, key_size, value_size, heads()}) > 0 && heads() % key_heads == 0 &&
              biases.size() == rates.size() && qkv.width == 2 * keys + width() &&
              gates.width == 2 * heads() && qkv.count == batch.size() && gates.count == qkv.count,
          "the rows do not fit the heads");
  const Rows factors = Rows::in(runtime.encoded_rows, gates.count, gates.width);
  runtime.for_each_row(gates.count, 0, [&](int row, float*) {
    for (int head = 0; head < heads(); ++head) {
      const float b = gates[row][head], a = gates[row][heads() + head] + biases[head];
      const float softplus = a > 20 ? a : std::log1p(std::exp(a));
      factors[row][2 * head] = 1 / (1 + std::exp(-b));
      factors[row][2 * head + 1] = std::exp(-rates[head] * softplus);
    }
  });

  const int blocks = divide_up(value_size, kBlock), tasks_each = heads() * blocks;
  const size_t room = size_t(key_size + kDeltaRows) * kBlock;
  const auto scratch = runtime.partials.reserve_each<float>(runtime.pool.size(), room);
  runtime.pool.run(batch.sequences() * tasks_each, [&](int task, int worker) {
    const int sequence = task / tasks_each, head = task % tasks_each / blocks;
    const int column = head * value_size + task % blocks * kBlock;
    const int columns = std::min(kBlock, value_size - task % blocks * kBlock);
    float *state = scratch[worker], *values = state + key_size * kBlock;
    const size_t offset = state_offset + size_t(column) * key_size;
    // A whole block is copied in one piece, and a narrower one row by row.
    const int pieces = columns == kBlock ? 1 : key_size, size = key_size / pieces * columns;
    if (columns < kBlock) std::fill_n(state, room, 0);
    for (int i = 0; i < pieces; ++i)
      states.read(sequence, offset + i * size, size, state + i * kBlock);

    int row = batch.query_start_loc[sequence];
    auto run_until = [&](int end) {
      for (int count; row < end; row += count) {
        count = std::min(kDeltaRows, end - row);
        for (int i = 0; i < count; ++i) {
          std::copy_n(qkv[row + i] + 2 * keys + column, columns, values + i * kBlock);
        }
        const float* queries = qkv[row] + head / (heads() / key_heads) * key_size;
        runtime.kernels.delta_rule({queries, queries + keys, qkv.stride, factors[row] + 2 * head,
                                    factors.stride, count, key_size, state, values});
        for (int i = 0; i < count; ++i)
          std::copy_n(values + i * kBlock, columns, out[row + i] + column);
      }
    };
    for (int written : states.written_by(sequence)) {
      run_until(batch.state_rows[written] + 1);
      for (int i = 0; i < pieces; ++i)
        states.write(written, offset + i * size, size, state + i * kBlock);
    }
    run_until(batch.query_start_loc[sequence + 1]);
  });
}

}  // namespace headstart
