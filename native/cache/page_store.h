// The keys or the values of one sequence in one layer, at one precision. A copy shares the pages.
#pragma once

#include <vector>

#include "../kernels/kernels.h"
#include "../model/shape.h"
#include "pages.h"

namespace edgespec {

class PageStore {
 public:
  PageStore(const AttentionShape& shape, int bits, bool values);

  int bits() const { return bits_; }
  int pages() const { return int(pages_.size()); }
  size_t page_bytes() const { return heads_ * head_bytes_; }
  PageTable table() const { return {addresses_.data(), bits_, head_bytes_}; }
  bool has(int page) const { return page < pages() && pages_[page]; }
  // Of the pages that `other` does not share.
  size_t bytes_beyond(const PageStore& other) const;

  // With `may_share`, no other holder reads what will be written, so nothing is copied.
  void make_writable(PagePool& pool, int page, bool may_share);
  void release(int page);
  void release_from(int page);
  void write(const Kernels& kernels, int head, int slot, const float* vector);
  void move(int head, int from, int to);
  // Appends whether it has the page, and then the page.
  void save(int page, std::vector<uint8_t>& bytes) const;
  void load(PagePool& pool, int page, const uint8_t* bytes);

 private:
  uint8_t* head_at(int head, int slot) { return addresses_[slot / kPage] + head * head_bytes_; }

  int bits_, head_dim_, heads_;
  bool values_;
  size_t head_bytes_;
  std::vector<PageRef> pages_;
  std::vector<uint8_t*> addresses_;  // the same, as the kernels read them
};

}  // namespace edgespec
