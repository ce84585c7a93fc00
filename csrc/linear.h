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

// Reads its packed weights in place, so they must outlive it.
class Matrix {
 public:
  // `bias` may be empty.
  Matrix(Runtime& runtime, const MatrixLayout& layout, std::span<const byte> memory,
         std::span<const float> bias);

  // out = activation(norm(x) W + bias) + residual. `residual` may be null.
  void apply(const Rows& x, const Norm& norm, Activation activation, const Rows* residual,
             const Rows& out) const;

  int inputs() const { return layout_.inputs; }
  int outputs() const { return layout_.outputs; }

 private:
  Runtime* runtime_;
  MatrixLayout layout_;
  const byte* memory_;
  std::vector<float> bias_;  // by column
};

}  // namespace headstart
