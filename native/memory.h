// Aligned, zeroed memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace edgespec {

// Whole pages from the operating system: untouched ones cost nothing, and freed ones go back.
class Mapping {
 public:
  Mapping(size_t bytes, bool huge_pages);
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  uint8_t* data() const { return data_; }

 private:
  void* base_;
  size_t size_;
  uint8_t* data_;
};

// Hands out neighbouring pieces of huge pages, which live as long as it does.
class Arena {
 public:
  uint8_t* allocate(size_t bytes);

 private:
  std::vector<std::unique_ptr<Mapping>> mappings_;
  uint8_t* next_ = nullptr;
  size_t left_ = 0;
};

struct alignas(64) CacheLine {
  uint8_t bytes[64];
};

// Scratch space that only grows. Growing does not keep its contents.
template <class T> class Scratch {
 public:
  T* reserve(size_t count) {
    const size_t lines = (count * sizeof(T) + sizeof(CacheLine) - 1) / sizeof(CacheLine);
    if (lines > lines_.size()) lines_ = std::vector<CacheLine>(lines);
    return data();
  }
  T* data() { return reinterpret_cast<T*>(lines_.data()); }
  const T* data() const { return reinterpret_cast<const T*>(lines_.data()); }

 private:
  std::vector<CacheLine> lines_;
};

}  // namespace edgespec
