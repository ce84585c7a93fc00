// Memory for weights, pages and scratch work. All of it starts on a cache line.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace headstart {

template <class T>
constexpr T divide_up(T value, T step) {
  return (value + step - 1) / step;
}

template <class T>
constexpr T round_up(T value, T step) {
  return divide_up(value, step) * step;
}

// An odd number of cache lines, so that the rows of a tile fall into different cache sets.
constexpr size_t padded_stride(size_t bytes) { return (divide_up<size_t>(bytes, 64) | 1) * 64; }

inline void prefetch(const void* first, size_t bytes) {
  for (size_t at = 0; at < bytes; at += 64)
    __builtin_prefetch(static_cast<const char*>(first) + at);
  asm volatile("");  // GCC drops the calls to a function that does nothing but prefetch
}

constexpr size_t kHugePage = 2 << 20;

// From now on, the pages of each new Mapping take turns among these NUMA nodes, one bit for each.
// Left to the thread that first touches them, all the weights could end up behind one node's bus.
void interleave_memory(uint64_t nodes);

// Zeroed memory, on huge pages where the system allows, that costs nothing until it is touched.
class Mapping {
 public:
  explicit Mapping(size_t bytes);
  Mapping(const Mapping&) = delete;
  ~Mapping();

  std::byte* data() const { return data_; }
  // Its pages take the place of those at `target`, at one stroke, and it is then empty. Returns
  // false where the system cannot do that. Its size must be whole huge pages: otherwise its advice
  // divides it into two areas, which only recent kernels move together.
  bool move_to(std::byte* target);

 private:
  size_t bytes_;
  std::byte* data_;
};

// A core prefetches past the end of what it reads, so it would keep taking the start of the next
// worker's array from that worker's cache. This gap between their arrays is never touched.
constexpr size_t kWorkerGap = 16 << 10;

// An array for each worker.
template <class T>
struct WorkerArrays {
  T* first = nullptr;
  size_t stride = 0;

  T* operator[](int worker) const { return first + worker * stride; }
};

// Grows to the largest size asked of it. Growing discards the contents.
class Scratch {
 public:
  template <class T>
  T* reserve(size_t count) {
    if (count * sizeof(T) > bytes_) grow(count * sizeof(T));
    return static_cast<T*>(data_.get());
  }

  template <class T>
  WorkerArrays<T> reserve_each(int workers, size_t count) {
    const size_t padded = padded_stride(count * sizeof(T)) / sizeof(T);
    const size_t stride = padded + kWorkerGap / sizeof(T);
    // A gap after the last array would hide an overrun from the address sanitizer.
    return {reserve<T>((workers - 1) * stride + padded), stride};
  }

 private:
  void grow(size_t bytes);

  std::shared_ptr<void> data_;
  size_t bytes_ = 0;
};

}  // namespace headstart
