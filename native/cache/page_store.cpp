#include "page_store.h"

#include "../kernels/layout.h"

namespace edgespec {

PageStore::PageStore(const AttentionShape& shape, int bits, bool values)
    : bits_(bits), head_dim_(shape.head_dim), heads_(shape.kv_heads), values_(values) {
  const int strips = values ? divide_up(head_dim_, kStrip) * kPage
                            : divide_up(head_dim_, kStripGroup) * kStripGroup;
  head_bytes_ = page_scale_bytes(bits) + strips * strip_bytes(bits);
}

size_t PageStore::bytes_beyond(const PageStore& other) const {
  size_t own = 0;
  for (int page = 0; page < pages(); ++page)
    own += has(page) && !(other.has(page) && other.pages_[page] == pages_[page]);
  return own * page_bytes();
}

void PageStore::make_writable(PagePool& pool, int page, bool may_share) {
  if (may_share && has(page)) return;
  if (page >= pages()) addresses_.resize(page + 1), pages_.resize(page + 1);
  addresses_[page] = pool.make_writable(pages_[page], page_bytes());
}

void PageStore::release(int page) {
  if (has(page)) pages_[page].reset(), addresses_[page] = nullptr;
}

void PageStore::release_from(int page) {
  if (page < pages()) pages_.resize(page), addresses_.resize(page);
}

void PageStore::save(int page, std::vector<uint8_t>& bytes) const {
  bytes.push_back(has(page));
  if (has(page)) bytes.insert(bytes.end(), addresses_[page], addresses_[page] + page_bytes());
}

void PageStore::load(PagePool& pool, int page, const uint8_t* bytes) {
  make_writable(pool, page, false);
  std::memcpy(addresses_[page], bytes, page_bytes());
}

void PageStore::write(const Kernels& kernels, int head, int slot, const float* vector) {
  (values_ ? kernels.store_value : kernels.store_key)(vector, head_dim_, bits_,
                                                      head_at(head, slot), slot % kPage);
}

void PageStore::move(int head, int from, int to) {
  const uint8_t* source = head_at(head, from);
  uint8_t* target = head_at(head, to);
  const int bits = bits_, head_dim = head_dim_;
  const size_t strip = strip_bytes(bits);
  from %= kPage, to %= kPage;
  if (bits < 16) std::memcpy(target + 2 * to, source + 2 * from, 2);
  source += page_scale_bytes(bits), target += page_scale_bytes(bits);
  if (!values_) {
    for (int d = 0; bits == 16 && d < head_dim; ++d)
      std::memcpy(target + code_at(16, d, to), source + code_at(16, d, from), 2);
    for (int d = 0; bits < 16 && d < head_dim; d += 32 / bits)
      std::memcpy(target + code_at(bits, d, to), source + code_at(bits, d, from), 4);
    return;
  }
  for (int d = 0; d < head_dim; d += kStrip, source += kPage * strip, target += kPage * strip) {
    if (bits == 16) {
      std::memcpy(target + to * strip, source + from * strip, strip);
    } else {
      uint32_t codes[kStrip];
      get_strip(source, bits, from, codes);
      set_strip(target, bits, to, codes);
    }
  }
}

}  // namespace edgespec
