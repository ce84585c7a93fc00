// Packed matrices, and the op that applies one.
#pragma once

#include <span>

#include "runtime.h"

namespace headstart {

// Weights in the panels that the kernels stream. The memory belongs to the arena.
class Matrix {
 public:
  // A gated matrix computes activation(gate) * up, and so has two columns for each output.
  Matrix(Runtime& runtime, Arena& arena, Dtype dtype, int inputs, int outputs, bool gated);

  // Stores `weights` [outputs, inputs] and their `bias`, if any, from the output `first` on.
  // A gated matrix numbers its gates first, then its ups. Returns whether all were finite.
  bool pack(int first, const Tensor& weights, std::span<const float> bias);

  // out = activation(norm(x) W + bias) + residual. `residual` may be null.
  void apply(const Rows& x, const Norm& norm, Activation activation, const Rows* residual,
             const Rows& out) const;

  int inputs() const { return inputs_; }
  int outputs() const { return outputs_; }

 private:
  int column_of(int output) const;

  Runtime* runtime_;
  const Format* format_;
  int inputs_, outputs_;
  bool gated_, biased_ = false;
  int depth_, columns_;  // as padded
  byte* panels_;
  float *scales_, *bias_;
};

}  // namespace headstart
