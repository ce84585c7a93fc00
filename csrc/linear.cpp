#include "linear.h"

namespace headstart {
namespace {

// A block of encoded rows should stay in the second-level cache while the weights pass it. Yet
// each block reads all the weights again, so it never shrinks to where memory would set the pace.
constexpr size_t kRowBlockBytes = 192 << 10;
constexpr int kMinBlockRows = 96;

// Without an early exit, so that it vectorizes.
bool all_finite(std::span<const float> values) {
  int finite = 1;
  for (float value : values) finite &= value - value == 0;
  return finite;
}

}  // namespace

MatrixLayout::MatrixLayout(Dtype dtype, int inputs, int outputs, bool gated)
    : dtype(dtype), inputs(inputs), outputs(outputs), gated(gated) {
  require(std::min(inputs, outputs) > 0 && std::max(inputs, outputs) <= 1 << 24,
          "a matrix's size is out of range");
  depth = round_up(inputs, kBlock);
  columns = round_up(gated ? 2 * round_up(outputs, kPanel) : outputs, kStrip);
  panel_bytes = size_t(columns) * depth * bytes_of(dtype);
}

int MatrixLayout::column_of(int output) const {
  if (!gated) return output;
  const int up = output / outputs, index = output % outputs;
  return (index / kPanel * 2 + up) * kPanel + index % kPanel;
}

void MatrixLayout::check(std::span<const byte> memory) const {
  require(memory.size() == bytes() && reinterpret_cast<uintptr_t>(memory.data()) % 64 == 0,
          "the memory does not fit the matrix");
}

bool pack(Runtime& runtime, const MatrixLayout& layout, std::span<byte> memory, int first,
          const Tensor& weights) {
  layout.check(memory);
  require(
      weights.width == layout.inputs && first >= 0 && first + weights.rows <= layout.used_columns(),
      "the weights do not fit the matrix");
  const std::lock_guard lock(runtime.mutex);
  float* scales = reinterpret_cast<float*>(memory.data() + layout.panel_bytes);
  std::atomic<bool> finite = true;
  runtime.for_each_row(weights.rows, layout.depth, [&](int row, float* spare) {
    runtime.kernels.widen(weights[row], weights.dtype, layout.inputs, spare);
    if (!all_finite({spare, size_t(layout.inputs)})) finite = false;  // rounding would hide it
    runtime.format(layout.dtype)
        .store_column(spare, layout.depth, memory.data(), scales, layout.column_of(first + row));
  });
  return finite;
}

Matrix::Matrix(Runtime& runtime, const MatrixLayout& layout, std::span<const byte> memory,
               std::span<const float> bias)
    : runtime_(&runtime), layout_(layout), memory_(memory.data()) {
  layout.check(memory);
  if (bias.empty()) return;
  require(std::ssize(bias) == layout.used_columns(), "the bias does not fit the matrix");
  bias_.resize(layout.columns);
  for (int i = 0; i < layout.used_columns(); ++i) bias_[layout.column_of(i)] = bias[i];
}

void Matrix::apply(const Rows& x, const Norm& norm, Activation activation, const Rows* residual,
                   const Rows& out) const {
  require(x.width == inputs() && out.width == outputs() && out.count == x.count &&
              (!residual || (residual->count == out.count && residual->stride == out.stride)),
          "the rows do not fit the matrix");
  if (x.count == 0) return;
  const Kernels& kernels = runtime_->kernels;
  const Format& format = runtime_->format(layout_.dtype);

  const size_t stride = padded_stride(format.encoded_bytes(layout_.depth));
  byte* encoded = runtime_->encoded_rows.reserve<byte>(x.count * stride);
  runtime_->for_each_row(x.count, layout_.depth, [&](int row, float* spare) {
    kernels.normalize(x[row], inputs(), norm, spare);
    if (row + 1 < x.count) prefetch(x[row + 1], inputs() * sizeof(float));
    format.encode(spare, layout_.depth, encoded + row * stride);
  });

  const int max_rows = std::max(kMinBlockRows, static_cast<int>(kRowBlockBytes / stride));
  // With a block for each thread, a row stays in one core's cache from op to op.
  const int blocks = std::max(divide_up(x.count, max_rows),
                              std::min(runtime_->pool.size(), x.count / kMinBlockRows));
  const int block_rows = round_up(divide_up(x.count, blocks), kernels.tile_rows);
  const int strips = layout_.columns / kStrip;
  runtime_->pool.run(divide_up(x.count, block_rows) * strips, [&](int task, int) {
    const int row = task / strips * block_rows, column = task % strips * kStrip;
    format.multiply({
        .rows = encoded + row * stride,
        .row_stride = stride,
        .row_count = std::min(block_rows, x.count - row),
        .panels = memory_,
        .scales = reinterpret_cast<const float*>(memory_ + layout_.panel_bytes),
        .bias = bias_.empty() ? nullptr : bias_.data(),
        .depth = layout_.depth,
        .column = column,
        .activation = activation,
        .gated = layout_.gated,
        .residual = residual ? (*residual)[row] : nullptr,
        .out = out[row],
        .out_stride = out.stride,
    });
  });
}

}  // namespace headstart
