// Packed matrices, and the op that applies one.
#pragma once

#include <span>
#include <vector>

#include "runtime.h"

namespace headstart {

// A packed matrix is one run of bytes: its panels, then a float scale for each column. Compiled
// artifacts hold such runs as they are, so a change to the layout needs a new artifact version.
struct MatrixLayout {
  MatrixLayout(Dtype dtype, int inputs, int outputs, bool gated);

  bool operator==(const MatrixLayout&) const = default;

  size_t bytes() const { return panel_bytes + columns * sizeof(float); }
  // A gated matrix numbers its gates first, then its ups.
  int column_of(int output) const;
  int used_columns() const { return gated ? 2 * outputs : outputs; }
  void check(std::span<const byte> memory) const;

  Dtype dtype;
  int inputs, outputs;
  bool gated;          // it computes activation(gate) * up, with two columns for each output
  int depth, columns;  // as padded
  size_t panel_bytes;
};

// Stores `weights` [outputs, inputs] from the output `first` on, and returns whether all were
// finite. `memory` starts out as zeros, which its padding keeps.
bool pack(Runtime& runtime, const MatrixLayout& layout, std::span<byte> memory, int first,
          const Tensor& weights);

// The columns that one task computes: a strip, or a panel.
struct Columns {
  int first;
  bool one_panel = false;
};

// Reads its packed weights in place, so they must outlive it.
class Matrix {
 public:
  // `bias` may be empty.
  Matrix(Runtime& runtime, const MatrixLayout& layout, std::span<const byte> memory,
         std::span<const float> bias);

  // out = epilogue(norm(x) W + bias) + residual. `residual` may be null. `updates` is empty, or
  // has for each row null or an adapter's update of W. With `precise`, a second product makes up
  // for the rounding of x.
  void apply(const Rows& x, const Norm& norm, const Epilogue& epilogue, const Rows* residual,
             const Rows& out, std::span<const Update* const> updates = {},
             bool precise = false) const;

  // The pieces of `apply`. A row is encoded once, through `spare`, which has room for the depth.
  // Then a task multiplies a block of rows by its columns. `residual` is strided like `out`.
  // `biases` has one for each row, by column, and takes the place of the matrix's own.
  void encode(const float* x, const Norm& norm, float* spare, byte* to) const;
  void multiply(const byte* encoded, Columns columns, const Epilogue& epilogue,
                const float* residual, const Rows& out, const UpdatedRows& updated = {},
                const Rows& biases = {}) const;
  // How many of `count` rows a block takes, so that these threads finish soonest.
  int block_rows(int count, int threads) const;

  const MatrixLayout& layout() const { return layout_; }
  std::span<const byte> panels() const { return {memory_, layout_.panel_bytes}; }
  size_t encoded_stride() const { return encoded_stride_; }
  int depth() const { return layout_.depth; }
  int strips() const { return layout_.columns / kStrip; }
  int inputs() const { return layout_.inputs; }
  int outputs() const { return layout_.outputs; }

 private:
  const MatrixUnit* unit() const;  // null unless the runtime has one for this dtype
  Rows corrected_biases(const Rows& x, const Norm& norm, byte* encoded) const;
  Rows encode_and_project(const Rows& x, const Norm& norm, std::span<const Update* const> updates,
                          byte* encoded) const;

  Runtime* runtime_;
  MatrixLayout layout_;
  const byte* memory_;
  size_t encoded_stride_;
  std::vector<float> bias_;  // by column
};

}  // namespace headstart
