#include "linear.h"

namespace headstart {
namespace {

// A block of encoded rows should stay in the second-level cache while the weights pass it. Yet
// each block reads all the weights again, so it never shrinks to where memory would set the pace.
constexpr size_t kRowBlockBytes = 192 << 10;
constexpr int kMinBlockRows = 96;
// AMX would wait for rows from any further cache. Its processors have 2 MB of the second level.
constexpr size_t kUnitBlockBytes = 1400 << 10;
// Unless threads would be idle. To read its strip then takes a task as long as this many more rows.
constexpr int kSmallestBlockRows = 24, kRowsPerRead = 12;
constexpr int kEvenRounds = 16;  // with so many tasks for each thread, the last round hardly counts

// A matrix's columns as tasks. Strips that would leave threads idle in the last round are split
// into panels, which are spread evenly among the whole ones. Each run of whole strips is followed
// by a panel, so that a job ends with a short task.
struct Pieces {
  int strips, split;

  int count() const { return strips + split * (kStripPanels - 1); }
  Columns operator[](int index) const {
    auto whole_before = [&](int64_t i) {
      return static_cast<int>(divide_up<int64_t>(i * (strips - split), count()));
    };
    const int whole = whole_before(index);
    return {whole * kStrip + (index - whole) * kPanel, whole_before(index + 1) == whole};
  }
};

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
  panel_bytes =
      size_t(columns) * depth / 16 * (is_int4(dtype) ? kInt4Sixteenths : 16 * bytes_of(dtype));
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
  const auto lock = runtime.lock();
  float* scales = reinterpret_cast<float*>(memory.data() + layout.panel_bytes);
  std::atomic<bool> finite = true;
  runtime.for_each_row(weights.rows, 2 * layout.depth, [&](int row, float* spare) {
    runtime.kernels.widen(weights[row], weights.dtype, layout.inputs, spare);
    if (!all_finite({spare, size_t(layout.inputs)})) finite = false;  // rounding would hide it
    runtime.matrix_format(layout.dtype)
        .store_column(spare, layout.depth, memory.data(), scales, layout.column_of(first + row));
  });
  return finite;
}

Matrix::Matrix(Runtime& runtime, const MatrixLayout& layout, std::span<const byte> memory,
               std::span<const float> bias)
    : runtime_(&runtime),
      layout_(layout),
      memory_(memory.data()),
      encoded_stride_(
          padded_stride(runtime.matrix_format(layout.dtype).encoded_bytes(layout.depth))) {
  layout.check(memory);
  if (bias.empty()) return;
  require(std::ssize(bias) == layout.used_columns(), "the bias does not fit the matrix");
  bias_.resize(layout.columns);
  for (int i = 0; i < layout.used_columns(); ++i) bias_[layout.column_of(i)] = bias[i];
}

void Matrix::apply(const Rows& x, const Norm& norm, const Epilogue& epilogue, const Rows* residual,
                   const Rows& out, std::span<const Update* const> updates, bool precise) const {
  require(x.width == inputs() && (updates.empty() || std::ssize(updates) == x.count) &&
              out.width == outputs() && out.count == x.count &&
              (!residual || (residual->count == out.count && residual->stride == out.stride)),
          "the rows do not fit the matrix");
  if (x.count == 0) return;
  byte* encoded = runtime_->encoded_rows.reserve<byte>(x.count * encoded_stride_);
  const Rows biases = precise ? corrected_biases(x, norm, encoded) : Rows{};
  Rows projected;
  if (std::ranges::any_of(updates, std::identity())) {
    projected = encode_and_project(x, norm, updates, encoded);
  } else {
    runtime_->for_each_row(x.count, depth(), [&](int row, float* spare) {
      if (row + 1 < x.count) prefetch(x[row + 1], inputs() * sizeof(float));
      encode(x[row], norm, spare, encoded + row * encoded_stride_);
    });
  }

  const int threads = runtime_->pool.size(), rows = block_rows(x.count, threads);
  const bool may_split = !layout_.gated && !projected.data &&
                         x.count <= (strips() < threads ? runtime_->kernels.tile_rows : 1);
  const Pieces cut{strips(), may_split ? strips() % threads : 0};
  const int pieces = cut.count();
  runtime_->pool.run(divide_up(x.count, rows) * pieces, [&](int task, int) {
    const int row = task / pieces * rows;
    multiply(encoded + row * encoded_stride_, cut[task % pieces], epilogue,
             residual ? (*residual)[row] : nullptr, out.slice(row, std::min(rows, x.count - row)),
             projected.data ? UpdatedRows{&updates[row], projected[row], projected.stride}
                            : UpdatedRows{},
             biases.data ? biases.slice(row, 0) : Rows{});
  });
}

// For each row, the bias plus the product of what rounding takes from that row. None for floats.
Rows Matrix::corrected_biases(const Rows& x, const Norm& norm, byte* encoded) const {
  const auto encode_error = runtime_->matrix_format(layout_.dtype).encode_error;
  if (!encode_error) return {};
  runtime_->for_each_row(x.count, depth(), [&](int row, float* spare) {
    runtime_->kernels.normalize(x[row], inputs(), norm, spare);
    encode_error(spare, depth(), encoded + row * encoded_stride_);
  });
  Matrix by_column = *this;
  by_column.layout_.gated = false;
  const Rows biases = Rows::in(runtime_->bias_rows, x.count, layout_.columns);
  runtime_->pool.run(strips(), [&](int strip, int) {
    by_column.multiply(encoded, {strip * kStrip}, {}, nullptr, biases);
  });
  return biases;
}

// A x is taken while the normalized rows are in cache, so it needs no pass of its own.
// The few rows of a decode step are spread over the threads, since each may read another A.
Rows Matrix::encode_and_project(const Rows& x, const Norm& norm,
                                std::span<const Update* const> updates, byte* encoded) const {
  int rank = 0;
  for (const Update* update : updates) rank = std::max(rank, update ? update->rank : 0);
  const int threads = runtime_->pool.size();
  const int tile = std::min(runtime_->kernels.tile_rows, divide_up(x.count, threads));
  const Rows projected = Rows::in(runtime_->projected_rows, x.count, rank);
  const size_t stride = padded_stride(depth() * sizeof(float)) / sizeof(float);
  const auto spare = runtime_->spare_rows.reserve_each<float>(threads, tile * stride);
  runtime_->pool.run(divide_up(x.count, tile), [&](int task, int worker) {
    const int first = task * tile, count = std::min(tile, x.count - first);
    const Rows normalized{spare[worker], stride, count, depth()};
    for (int i = 0; i < count; ++i) {
      if (first + i + 1 < x.count) prefetch(x[first + i + 1], inputs() * sizeof(float));
      runtime_->kernels.normalize(x[first + i], inputs(), norm, normalized[i]);
    }
    for (int begin = 0, end; begin < count; begin = end) {
      const Update* update = updates[first + begin];
      for (end = begin + 1; end < count && updates[first + end] == update;) ++end;
      if (!update) continue;
      runtime_->kernels.project({update, normalized[begin], normalized.stride, end - begin,
                                 projected[first + begin], projected.stride});
    }
    for (int i = 0; i < count; ++i) {
      runtime_->matrix_format(layout_.dtype)
          .encode(normalized[i], depth(), encoded + (first + i) * encoded_stride_);
    }
  });
  return projected;
}

void Matrix::encode(const float* x, const Norm& norm, float* spare, byte* to) const {
  runtime_->kernels.normalize(x, inputs(), norm, spare);
  runtime_->matrix_format(layout_.dtype).encode(spare, depth(), to);
}

void Matrix::multiply(const byte* encoded, Columns columns, const Epilogue& epilogue,
                      const float* residual, const Rows& out, const UpdatedRows& updated,
                      const Rows& biases) const {
  const MatrixUnit* unit = this->unit();
  const bool on_unit = unit && out.count >= unit->tile_rows && !columns.one_panel;
  const auto kernel = on_unit ? unit->multiply[static_cast<int>(layout_.dtype)]
                              : runtime_->matrix_format(layout_.dtype).multiply;
  kernel({
      .rows = encoded,
      .row_stride = encoded_stride_,
      .row_count = out.count,
      .panels = memory_,
      .scales = reinterpret_cast<const float*>(memory_ + layout_.panel_bytes),
      .bias = biases.data     ? biases.data
              : bias_.empty() ? nullptr
                              : bias_.data(),
      .bias_stride = biases.stride,
      .depth = depth(),
      .column = columns.first,
      .one_panel = columns.one_panel,
      .epilogue = epilogue,
      .gated = layout_.gated,
      .residual = residual,
      .out = out.data,
      .out_stride = out.stride,
      .updated = updated,
  });
}

const MatrixUnit* Matrix::unit() const {
  const MatrixUnit* unit = runtime_->matrix_unit;
  return unit && unit->multiply[static_cast<int>(layout_.dtype)] ? unit : nullptr;
}

int Matrix::block_rows(int count, int threads) const {
  const MatrixUnit* unit = this->unit();
  const int tile = unit ? unit->tile_rows : runtime_->kernels.tile_rows;
  auto rows_in = [&](int blocks) { return round_up(divide_up(count, blocks), tile); };
  auto time_of = [&](int rows) {
    return divide_up(divide_up(count, rows) * strips(), threads) * (rows + kRowsPerRead);
  };
  int most = std::max(kMinBlockRows, static_cast<int>(kRowBlockBytes / encoded_stride_));
  // Each block unpacks int4 again, and a unit is done with its weights sooner.
  if (is_int4(layout_.dtype) || unit) most *= 3;
  if (unit)
    most = std::clamp(static_cast<int>(kUnitBlockBytes / encoded_stride_), kMinBlockRows, most);
  // With whole blocks for each thread, a row stays in one core's cache from op to op.
  int blocks = std::max(divide_up(count, most), std::min(threads, count / kMinBlockRows));
  if (blocks > threads && count / round_up(blocks, threads) >= kMinBlockRows) {
    blocks = round_up(blocks, threads);
  }
  int best = rows_in(blocks);
  while (++blocks <= count / kSmallestBlockRows && blocks * strips() < kEvenRounds * threads) {
    if (time_of(rows_in(blocks)) < time_of(best)) best = rows_in(blocks);
  }
  return best;
}

}  // namespace headstart
