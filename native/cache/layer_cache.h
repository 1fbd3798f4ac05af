// One sequence's KV cache in one attention layer. A copy shares the pages.
#pragma once

#include <array>

#include "page_store.h"
#include "slots.h"

namespace edgespec {

// Where keys or values have 4 bits, the first page and the latest two are also kept at 8 bits.
// Which copy a query reads depends on positions alone, so batching cannot change a result.
//
// ZipCache (He et al., 2024) reads a whole prompt at 8 bits while it tallies attention. Then each
// head swaps its most attended entries into the first pages, which stay precise. Keys carry their
// own position, so their order does not matter.
class LayerCache {
 public:
  explicit LayerCache(const AttentionShape& shape);

  static int precise_page(int position) { return position / kPage - 1; }

  // Entries below 16 bits are stored rotated.
  bool rotates_keys() const { return shape_->key_bits < 16; }
  bool rotates_values() const { return shape_->value_bits < 16; }
  bool has_precise_pages() const { return shape_->key_bits == 4 || shape_->value_bits == 4; }
  bool tallies() const { return !tallies_.empty(); }
  void describe(Attention& job);
  // What the token after `length` others reads.
  size_t bytes(int length) const;
  size_t bytes_beyond(const LayerCache& other) const;

  // Of the two, this one goes on filling the last page, and the copy will need its own.
  void share_with(LayerCache& copy);
  void make_writable(PagePool& pool, int first_slot, int end_slot);
  void write(const Kernels& kernels, int head, int slot, int position, const float* key,
             const float* value);
  // Moves a path's entries to follow the `length` committed tokens.
  void commit(const std::vector<int>& path, int length);
  // Gives back the pages that have left the sliding window, or the precise one.
  void release_unread(int length);
  bool can_resume_at(int length) const;
  void truncate(int length);
  // Takes the first slots for committed, whether or not it has their pages.
  void resume(int length);
  void start_tally();
  void keep_salient(PagePool& pool, float share);

  std::array<PageStore, 4>& stores() { return stores_; }
  const std::array<PageStore, 4>& stores() const { return stores_; }

  Slots slots;

 private:
  enum Store { kKeys, kValues, kPreciseKeys, kPreciseValues, kStores };

  int first_in_window(int length) const;
  bool holds(int store, int page) const;
  bool is_read(int store, int page, int first_slot, int committed) const;

  const AttentionShape* shape_;
  std::array<PageStore, kStores> stores_;
  int sink_pages_ = 1;
  int own_from_ = 0;  // no other sequence reads or writes our slots from here on
  std::vector<std::vector<int>> positions_;  // [head][slot], where a key bias needs them
  std::vector<std::vector<float>> tallies_;  // [head][slot], during a prefill
};

}  // namespace edgespec
