// A key's or a query's coordinates in a head's basis.
#pragma once

#include "attention/passes.h"

namespace headstart {

class Projector {
 public:
  explicit Projector(const LayerStep& step) : step_(step), rows_(step.shape.head_size) {
    for (int i = 0; i < step.shape.head_size; ++i) rows_[i] = i * sketched() * sizeof(float);
  }

  // Rows of both `x` and `out` are a whole depth apart.
  void project(const float* x, int rows, int kv_head, float* out, PrefetchQueue& prefetches) const {
    const size_t depth = step_.layout.depth;
    const std::vector<float>& basis = step_.scoring.basis;
    if (basis.empty()) {
      std::copy_n(x, rows * depth, out);
      return;
    }
    // A tile reads on into the basis's next rows, and those results are ignored.
    const int size = step_.shape.head_size;
    const byte* first = reinterpret_cast<const byte*>(&basis[kv_head * size * sketched()]);
    step_.runtime.format(Dtype::kFp32)
        .combine({first, rows_.data(), size, x, depth, rows, sketched(), nullptr, out, depth},
                 prefetches);
  }

 private:
  int sketched() const { return step_.shape.policy.sketched; }

  const LayerStep& step_;
  std::vector<ptrdiff_t> rows_;
};

}  // namespace headstart
