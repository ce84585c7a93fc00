#include "linear.h"

namespace headstart {
namespace {

// A block of encoded rows should stay in the second-level cache while the weights pass it. Yet
// each block reads all the weights again, so it never shrinks to where memory would set the pace.
constexpr size_t kRowBlockBytes = 192 << 10;
constexpr int kLeastBlockRows = 96;

// Without an early exit, so that it vectorizes.
bool all_finite(std::span<const float> values) {
  int finite = 1;
  for (float value : values) finite &= value - value == 0;
  return finite;
}

}  // namespace

Matrix::Matrix(Runtime& runtime, Arena& arena, Dtype dtype, int inputs, int outputs, bool gated)
    : runtime_(&runtime),
      format_(&runtime.format(dtype)),
      inputs_(inputs),
      outputs_(outputs),
      gated_(gated),
      depth_(round_up(inputs, kBlock)),
      columns_(round_up(gated ? 2 * round_up(outputs, kPanel) : outputs, kStrip)) {
  require(inputs > 0 && outputs > 0, "a matrix needs inputs and outputs");
  // Padding columns keep the arena's zeros, and so give zeros.
  panels_ = arena.allocate(size_t(columns_) * depth_ * format_->element_bytes);
  scales_ = reinterpret_cast<float*>(arena.allocate(columns_ * sizeof(float)));
  bias_ = reinterpret_cast<float*>(arena.allocate(columns_ * sizeof(float)));
}

int Matrix::column_of(int output) const {
  if (!gated_) return output;
  const int up = output / outputs_, index = output % outputs_;
  return (index / kPanel * 2 + up) * kPanel + index % kPanel;
}

bool Matrix::pack(int first, const Tensor& weights, std::span<const float> bias) {
  require(weights.width == inputs_ && first >= 0 &&
              first + weights.rows <= (gated_ ? 2 : 1) * outputs_ &&
              (bias.empty() || std::ssize(bias) == weights.rows),
          "the weights do not fit the matrix");
  const std::lock_guard lock(runtime_->mutex);
  biased_ |= !bias.empty();
  std::atomic<bool> finite = true;
  runtime_->for_each_row(weights.rows, depth_, [&](int row, float* spare) {
    const int column = column_of(first + row);
    runtime_->kernels.widen(weights[row], weights.dtype, inputs_, spare);
    if (!all_finite({spare, size_t(inputs_)})) finite = false;  // rounding would hide it
    format_->store_column(spare, depth_, panels_, scales_, column);
    if (!bias.empty()) bias_[column] = bias[row];
  });
  return finite;
}

void Matrix::apply(const Rows& x, const Norm& norm, Activation activation, const Rows* residual,
                   const Rows& out) const {
  require(x.width == inputs_ && out.width == outputs_ && out.count == x.count &&
              (!residual || (residual->count == out.count && residual->stride == out.stride)),
          "the rows do not fit the matrix");
  if (x.count == 0) return;
  const Kernels& kernels = runtime_->kernels;

  const size_t stride = padded_stride(format_->encoded_bytes(depth_));
  byte* encoded = runtime_->encoded_rows.reserve<byte>(x.count * stride);
  runtime_->for_each_row(x.count, depth_, [&](int row, float* spare) {
    kernels.normalize(x[row], inputs_, norm, spare);
    format_->encode(spare, depth_, encoded + row * stride);
  });

  const int most_rows = std::max(kLeastBlockRows, static_cast<int>(kRowBlockBytes / stride));
  const int block_rows =
      round_up(divide_up(x.count, divide_up(x.count, most_rows)), kernels.tile_rows);
  const int strips = columns_ / kStrip;
  runtime_->pool.run(divide_up(x.count, block_rows) * strips, [&](int task, int) {
    const int row = task / strips * block_rows, column = task % strips * kStrip;
    format_->multiply({
        .rows = encoded + row * stride,
        .row_stride = stride,
        .row_count = std::min(block_rows, x.count - row),
        .panels = panels_,
        .scales = scales_,
        .bias = biased_ ? bias_ : nullptr,
        .depth = depth_,
        .column = column,
        .activation = activation,
        .gated = gated_,
        .residual = residual ? (*residual)[row] : nullptr,
        .out = out[row],
        .out_stride = out.stride,
    });
  });
}

}  // namespace headstart
