#include "layer_cache.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "../kernels/layout.h"

namespace edgespec {

LayerCache::LayerCache(const AttentionShape& shape)
    : shape_(&shape),
      stores_{{{shape, shape.key_bits, false}, {shape, shape.value_bits, true}, {shape, 8, false},
               {shape, 8, true}}},
      positions_(shape.key_bias.empty() ? 0 : shape.kv_heads) {}

int LayerCache::first_in_window(int length) const {
  return shape_->window ? slots.first_from(length + 1 - shape_->window) : 0;
}

// Whether new entries of this page go into the store.
bool LayerCache::holds(int store, int page) const {
  if (store >= kPreciseKeys) return stores_[store - kPreciseKeys].bits() == 4;
  return stores_[store].bits() != 4 || page >= sink_pages_ || tallies();
}

// Whether any later token needs the page.
bool LayerCache::is_read(int store, int page, int first_slot, int committed) const {
  if (page < first_slot / kPage || !holds(store, page)) return false;
  return store < kPreciseKeys || tallies() || page < sink_pages_ || page >= precise_page(committed);
}

void LayerCache::describe(Attention& job) {
  job.committed = slots.committed();
  job.sink_pages = tallies() ? int(tallies_[0].size()) : sink_pages_;
  job.attention = tallies() ? tallies_[job.head].data() : nullptr;
  job.bias.positions = positions_.empty() ? nullptr : positions_[job.head].data();
  job.keys = stores_[kKeys].table();
  job.values = stores_[kValues].table();
  job.precise_keys = stores_[shape_->key_bits == 4 ? kPreciseKeys : kKeys].table();
  job.precise_values = stores_[shape_->value_bits == 4 ? kPreciseValues : kValues].table();
}

size_t LayerCache::bytes(int length) const {
  const int first = first_in_window(length), committed = slots.committed();
  size_t bytes = 0;
  for (int store = 0; store < kStores; ++store)
    for (int page = 0; page * kPage < committed; ++page)
      if (is_read(store, page, first, committed))
        bytes += std::min(kPage, committed - page * kPage) * stores_[store].page_bytes();
  return bytes / kPage;
}

size_t LayerCache::bytes_beyond(const LayerCache& other) const {
  size_t bytes = 0;
  for (int store = 0; store < kStores; ++store)
    bytes += stores_[store].bytes_beyond(other.stores_[store]);
  return bytes;
}

void LayerCache::share_with(LayerCache& copy) {
  own_from_ = std::max(own_from_, slots.committed());
  copy.own_from_ = std::numeric_limits<int>::max();
}

void LayerCache::make_writable(PagePool& pool, int first_slot, int end_slot) {
  for (int store = 0; store < kStores; ++store)
    for (int page = first_slot / kPage; page * kPage < end_slot; ++page)
      if (holds(store, page)) stores_[store].make_writable(pool, page, first_slot >= own_from_);
  own_from_ = std::min(own_from_, first_slot);
  for (std::vector<float>& tally : tallies_) tally.resize(end_slot);
  for (std::vector<int>& positions : positions_) {
    positions.resize(end_slot);
    positions.resize(divide_up(end_slot, kPage) * kPage);  // with zeros, which are read too
  }
}

void LayerCache::write(const Kernels& kernels, int head, int slot, int position, const float* key,
                       const float* value) {
  if (!positions_.empty()) positions_[head][slot] = position;
  for (int store = 0; store < kStores; ++store)
    if (holds(store, slot / kPage)) stores_[store].write(kernels, head, slot, store % 2 ? value : key);
}

// A fork may share these pages by now, but it reads no slot that was pending.
void LayerCache::commit(const std::vector<int>& path, int length) {
  const int committed = slots.committed();
  for (size_t i = 0; i < path.size(); ++i) {
    if (slots.of_node(path[i]) < 0) continue;
    const int from = committed + slots.of_node(path[i]), to = slots.committed();
    for (int head = 0; from != to && head < shape_->kv_heads; ++head) {
      if (!positions_.empty()) positions_[head][to] = positions_[head][from];
      for (int store = 0; store < kStores; ++store)
        if (holds(store, to / kPage)) stores_[store].move(head, from, to);
    }
    slots.keep(length + int(i));
  }
}

void LayerCache::release_unread(int length) {
  if (!shape_->window && !has_precise_pages()) return;
  const int first = first_in_window(length), committed = slots.committed();
  for (int store = 0; store < kStores; ++store)
    for (int page = 0; page < stores_[store].pages(); ++page)
      if (!is_read(store, page, first, committed)) stores_[store].release(page);
}

bool LayerCache::can_resume_at(int length) const {
  const int first = first_in_window(length);
  for (int store = 0; store < kStores; ++store)
    for (int page = first / kPage; page * kPage < length; ++page)
      if (is_read(store, page, first, length) && !stores_[store].has(page)) return false;
  return true;
}

void LayerCache::truncate(int length) {
  for (PageStore& store : stores_) store.release_from(divide_up(length, kPage));
  slots.truncate(length);
}

void LayerCache::resume(int length) {
  slots.truncate(length);
  for (std::vector<int>& positions : positions_) {
    positions.assign(divide_up(length, kPage) * kPage, 0);
    std::iota(positions.begin(), positions.begin() + length, 0);
  }
}

void LayerCache::start_tally() {
  // A sliding window finds its entries by their slots, so those cannot be swapped.
  if (shape_->key_bits != 4 || shape_->value_bits != 4 || shape_->window) return;
  tallies_.assign(shape_->kv_heads, {});
  sink_pages_ = 1;
}

void LayerCache::keep_salient(PagePool& pool, float share) {
  const int length = slots.committed();
  make_writable(pool, 0, length);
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
      for (Store store : {kPreciseKeys, kPreciseValues}) stores_[store].move(head, salient, faint);
      for (Store store : {kKeys, kValues}) stores_[store].move(head, faint, salient);
      if (!positions_.empty()) std::swap(positions_[head][salient], positions_[head][faint]);
    }
  }
  tallies_.clear();
  release_unread(length);
}

}  // namespace edgespec
