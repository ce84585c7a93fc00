#include "memory.h"

#include <sys/mman.h>

#include <cstdint>

namespace headstart {
namespace {

constexpr size_t kHugePage = 2 << 20;

}  // namespace

Mapping::Mapping(size_t bytes) : mapped_bytes_(bytes + kHugePage) {
  mapped_ = mmap(nullptr, mapped_bytes_, PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped_ == MAP_FAILED) throw std::bad_alloc();
  const uintptr_t address = reinterpret_cast<uintptr_t>(mapped_);
  data_ = static_cast<std::byte*>(mapped_) + (round_up<uintptr_t>(address, kHugePage) - address);
#ifdef MADV_HUGEPAGE
  madvise(data_, bytes, MADV_HUGEPAGE);  // only advice: a refusal costs speed alone
#endif
}

Mapping::~Mapping() { munmap(mapped_, mapped_bytes_); }

}  // namespace headstart
