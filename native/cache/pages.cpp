#include "pages.h"

#include <cstring>

namespace edgespec {

uint8_t* PagePool::make_writable(PageRef& page, size_t bytes) {
  if (page.use_count() != 1) {
    PageRef own(take(bytes), [this, bytes](uint8_t* spare) { give_back(spare, bytes); });
    if (page) std::memcpy(own.get(), page.get(), bytes);
    page = std::move(own);
  }
  return page.get();
}

size_t PagePool::bytes_in_use() const {
  const std::lock_guard<std::mutex> lock(mutex_);
  return in_use_;
}

uint8_t* PagePool::take(size_t bytes) {
  const std::lock_guard<std::mutex> lock(mutex_);
  uint8_t*& first = spare_[bytes];
  uint8_t* page = first;
  if (page) std::memcpy(&first, page, sizeof first);
  else page = arena_.allocate(bytes);
  in_use_ += bytes;
  return page;
}

void PagePool::give_back(uint8_t* page, size_t bytes) {
  const std::lock_guard<std::mutex> lock(mutex_);
  uint8_t*& first = spare_[bytes];
  std::memcpy(page, &first, sizeof first);
  first = page;
  in_use_ -= bytes;
}

}  // namespace edgespec
