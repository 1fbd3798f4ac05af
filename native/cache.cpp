#include "cache.h"

#include <algorithm>
#include <numeric>

#include "kernels/layout.h"

namespace edgespec {

PageStore::PageStore(const Shape& shape, int bits, bool values)
    : bits_(bits), head_dim_(shape.head_dim), heads_(shape.kv_heads), values_(values) {
  const int strips = values ? divide_up(head_dim_, kStrip) * kPage : head_dim_;
  head_bytes_ = page_scale_bytes(bits) + strips * strip_bytes(bits);
}

size_t PageStore::bytes(int slots) const {
  size_t stored = 0;
  for (int page = 0; page * kPage < slots; ++page)
    if (has(page)) stored += std::min(kPage, slots - page * kPage);
  return stored * heads_ * head_bytes_ / kPage;
}

void PageStore::allocate(Arena& arena, int first_slot, int end_slot) {
  const int end = divide_up(end_slot, kPage);
  if (pages_.size() < size_t(end)) pages_.resize(end);
  for (int page = first_slot / kPage; page < end; ++page) {
    if (pages_[page]) continue;
    if (spare_.empty()) spare_.push_back(arena.allocate(heads_ * head_bytes_));
    pages_[page] = spare_.back();
    spare_.pop_back();
  }
}

void PageStore::release(int page) {
  if (!has(page)) return;
  spare_.push_back(pages_[page]);
  pages_[page] = nullptr;
}

void PageStore::release_from(int page) {
  for (int last = int(pages_.size()) - 1; last >= page; --last) release(last);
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
  if (values_) {
    for (int d = 0; d < head_dim; d += kStrip, source += kPage * strip, target += kPage * strip)
      std::memcpy(target + to * strip, source + from * strip, strip);
  } else {
    for (int d = 0; d < head_dim; ++d, source += strip, target += strip)
      strip_set(target, bits, to, strip_get(source, bits, from));
  }
}

LayerCache::LayerCache(const Shape& shape, const LayerShape& layer)
    : keys_(shape, layer.key_bits, false),
      values_(shape, layer.value_bits, true),
      precise_keys_(shape, 8, false),
      precise_values_(shape, 8, true),
      positions_(layer.key_bias.empty() ? 0 : shape.kv_heads) {}

template <class Self, class Visit> void LayerCache::each_precise(Self& self, const Visit& visit) {
  if (self.keys_.bits() == 4) visit(self.precise_keys_);
  if (self.values_.bits() == 4) visit(self.precise_values_);
}

void LayerCache::describe(Attention& job) {
  job.sink_pages = tallies() ? int(tallies_[0].size()) : sink_pages_;
  job.attention = tallies() ? tallies_[job.head].data() : nullptr;
  job.bias.positions = positions_.empty() ? nullptr : positions_[job.head].data();
  job.keys = keys_.table();
  job.values = values_.table();
  job.precise_keys = (keys_.bits() == 4 ? precise_keys_ : keys_).table();
  job.precise_values = (values_.bits() == 4 ? precise_values_ : values_).table();
}

size_t LayerCache::bytes(int slots) const {
  return keys_.bytes(slots) + values_.bytes(slots) + precise_keys_.bytes(slots) +
         precise_values_.bytes(slots);
}

void LayerCache::allocate(Arena& arena, int first_slot, int end_slot) {
  const int sinks = tallies() ? 0 : sink_pages_ * kPage;  // no query reads these at 4 bits
  for (PageStore* store : {&keys_, &values_})
    store->allocate(arena, std::max(first_slot, store->bits() == 4 ? sinks : 0), end_slot);
  for (std::vector<float>& tally : tallies_) tally.resize(end_slot);
  for (std::vector<int>& positions : positions_) positions.resize(divide_up(end_slot, kPage) * kPage);
  each_precise(*this, [&](PageStore& store) { store.allocate(arena, first_slot, end_slot); });
}

void LayerCache::write(const Kernels& kernels, int head, int slot, int position, const float* key,
                       const float* value) {
  if (!positions_.empty()) positions_[head][slot] = position;
  for (PageStore* store : {&keys_, &precise_keys_})
    if (store->has(slot / kPage)) store->write(kernels, head, slot, key);
  for (PageStore* store : {&values_, &precise_values_})
    if (store->has(slot / kPage)) store->write(kernels, head, slot, value);
}

void LayerCache::move(int head, int from, int to) {
  if (!positions_.empty()) positions_[head][to] = positions_[head][from];
  for (PageStore* store : {&keys_, &values_, &precise_keys_, &precise_values_})
    if (store->has(to / kPage)) store->move(head, from, to);
}

void LayerCache::slide_window(int length, int held) {
  if (tallies()) return;
  each_precise(*this, [&](PageStore& store) {
    for (int page = sink_pages_; page < precise_page(length); ++page)
      if (page < precise_page(held) || page * kPage >= held) store.release(page);
  });
}

bool LayerCache::can_resume_at(int length) const {
  bool whole = true;
  each_precise(*this, [&](const PageStore& store) {
    for (int page = std::max(precise_page(length), 0); page * kPage < length; ++page)
      whole = whole && store.has(page);
  });
  return whole;
}

void LayerCache::truncate(int length) {
  for (PageStore* store : {&keys_, &values_, &precise_keys_, &precise_values_})
    store->release_from(divide_up(length, kPage));
}

void LayerCache::start_tally(int heads) {
  tallies_.assign(heads, {});
  sink_pages_ = 1;
}

void LayerCache::keep_salient(int length, float share) {
  const int old_pages = std::max(precise_page(length), 1);
  sink_pages_ = std::min(old_pages, 1 + int(share * float(length) / kPage));
  const int old = std::min(old_pages * kPage, length), kept = std::min(sink_pages_ * kPage, old);
  std::vector<int> order(old);
  for (int head = 0; head < int(tallies_.size()); ++head) {
    // An early entry has met more queries, so the mean counts and not the sum.
    const auto saliency = [&](int slot) {
      const float mean = tallies_[head][slot] / float(length - slot);
      return mean >= 0 ? mean : 0;  // NaN would break the sort
    };
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(),
                     [&](int a, int b) { return saliency(a) > saliency(b); });
    for (int rising = 0, sinking = kept; rising < kept; ++rising) {
      if (order[rising] < kept) continue;
      while (order[sinking] >= kept) ++sinking;
      const int salient = order[rising], faint = order[sinking++];
      for (PageStore* store : {&precise_keys_, &precise_values_}) store->move(head, salient, faint);
      for (PageStore* store : {&keys_, &values_}) store->move(head, faint, salient);
      if (!positions_.empty()) std::swap(positions_[head][salient], positions_[head][faint]);
    }
  }
  tallies_.clear();
  for (int page = 0; page < sink_pages_; ++page) keys_.release(page), values_.release(page);
  slide_window(length, 0);
}

}  // namespace edgespec
