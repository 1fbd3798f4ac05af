// One pool of counted pages. Sequences share a page until one of them writes to it.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "../memory.h"

namespace edgespec {

// When its last holder lets go, from any thread, a page returns to its pool.
using PageRef = std::shared_ptr<uint8_t>;

// It must outlive its pages.
class PagePool {
 public:
  // Makes the page its holder's own: a new one if there was none, or a copy if it is shared.
  uint8_t* make_writable(PageRef& page, size_t bytes);
  size_t bytes_in_use() const;

 private:
  uint8_t* take(size_t bytes);
  void give_back(uint8_t* page, size_t bytes);

  mutable std::mutex mutex_;
  Arena arena_;
  std::map<size_t, uint8_t*> spare_;  // by size. Each spare page begins with the next one's address
  size_t in_use_ = 0;
};

}  // namespace edgespec
