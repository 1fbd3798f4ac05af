#include "memory.h"

#include <algorithm>
#include <new>

#ifdef _WIN32
#include <windows.h>
#else
#include <sys/mman.h>
#endif

namespace edgespec {
namespace {

constexpr size_t kHugePage = size_t(2) << 20;
constexpr size_t kArenaStep = size_t(64) << 20;

}  // namespace

Mapping::Mapping(size_t bytes, bool huge_pages) : size_(bytes + (huge_pages ? kHugePage : 0)) {
#ifdef _WIN32
  base_ = VirtualAlloc(nullptr, size_, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
  if (!base_) throw std::bad_alloc();
#else
  base_ = mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base_ == MAP_FAILED) throw std::bad_alloc();
#endif
  data_ = static_cast<uint8_t*>(base_);
  if (!huge_pages) return;
  data_ += (kHugePage - reinterpret_cast<uintptr_t>(base_) % kHugePage) % kHugePage;
#ifdef MADV_HUGEPAGE
  madvise(data_, bytes, MADV_HUGEPAGE);  // only advice: small pages work too
#endif
}

Mapping::~Mapping() {
#ifdef _WIN32
  VirtualFree(base_, 0, MEM_RELEASE);
#else
  munmap(base_, size_);
#endif
}

uint8_t* Arena::allocate(size_t bytes) {
  bytes = (bytes + sizeof(CacheLine) - 1) / sizeof(CacheLine) * sizeof(CacheLine);
  if (bytes > left_) {
    const size_t size = std::max(bytes, kArenaStep);
    next_ = mappings_.emplace_back(std::make_unique<Mapping>(size, true))->data();
    left_ = size;
  }
  uint8_t* piece = next_;
  next_ += bytes;
  left_ -= bytes;
  return piece;
}

}  // namespace edgespec
