// What every op runs on: the chosen kernels, the threads, and their scratch memory.
#pragma once

#include <algorithm>
#include <mutex>
#include <stdexcept>
#include <string>

#include "dispatch.h"
#include "memory.h"
#include "pool.h"

namespace headstart {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

constexpr bool is_int4(Dtype dtype) { return dtype >= Dtype::kInt4; }
constexpr bool is_float(Dtype dtype) { return dtype >= Dtype::kBf16 && dtype <= Dtype::kFp32; }

constexpr int bytes_of(Dtype dtype) { return !is_float(dtype) ? 1 : dtype == Dtype::kFp32 ? 4 : 2; }

// Activations, a row for each token. Rows are readable and writable to the end of their block.
struct Rows {
  float* data = nullptr;
  size_t stride = 0;
  int count = 0, width = 0;

  float* operator[](int row) const { return data + row * stride; }
  Rows slice(int first, int length) const { return {(*this)[first], stride, length, width}; }

  static Rows in(Scratch& memory, int count, int width) {
    const size_t stride = padded_stride(round_up(width, kBlock) * sizeof(float)) / sizeof(float);
    return {memory.reserve<float>(count * stride), stride, count, width};
  }
};

// A matrix of floats as a checkpoint holds it: row after row, not necessarily aligned.
struct Tensor {
  const byte* data;
  Dtype dtype;
  int rows, width;

  const byte* operator[](int row) const { return data + size_t(row) * width * bytes_of(dtype); }
};

// Models may share a runtime. Whoever runs ops on it holds its lock meanwhile.
struct Runtime {
  static constexpr int kMinTaskRows = 4, kMaxTaskRows = 16;

  Runtime(const std::string& isa, int threads, const std::vector<ThreadPool::Cpus>& cpus = {})
      : kernels(kernels_for(isa)), pool(std::max(threads, 1), cpus) {}

  // Also stops whatever the pool does in the background.
  [[nodiscard]] std::unique_lock<std::mutex> lock() {
    std::unique_lock held(mutex);
    pool.stop_background();
    return held;
  }

  const Format& format(Dtype dtype) const { return kernels.formats[static_cast<int>(dtype)]; }
  const MatrixFormat& matrix_format(Dtype dtype) const {
    return kernels.matrices[static_cast<int>(dtype)];
  }

  // Calls visit(index, spare) for each index below `count`. `spare` is room for `width` floats
  // that belongs to the visiting thread. A few rows run inline, which beats a handoff.
  template <class Visit>
  void for_each_row(int count, int width, const Visit& visit) {
    const int rows = std::clamp(divide_up(count, 2 * pool.size()), kMinTaskRows, kMaxTaskRows);
    const auto spare = spare_rows.reserve_each<float>(pool.size(), round_up(width, kBlock));
    pool.run(divide_up(count, rows), [&](int task, int worker) {
      const int first = task * rows, end = std::min(count, first + rows);
      for (int index = first; index < end; ++index) visit(index, spare[worker]);
    });
  }

  const Kernels& kernels;
  const MatrixUnit* matrix_unit = nullptr;
  ThreadPool pool;
  std::mutex mutex;
  Scratch spare_rows, encoded_rows, partials, visible, expert_rows, projected_rows, bias_rows;
};

}  // namespace headstart
