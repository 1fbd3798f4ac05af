// The KV cache: pages that are allocated as the context grows.
#pragma once

#include <vector>

#include "kernels/kernels.h"
#include "memory.h"
#include "shape.h"

namespace edgespec {

// The keys or the values of one layer at one precision.
class PageStore {
 public:
  PageStore(const Shape& shape, int bits, bool values);

  int bits() const { return bits_; }
  PageTable table() const { return {pages_.data(), bits_, head_bytes_}; }
  bool has(int page) const { return size_t(page) < pages_.size() && pages_[page]; }
  size_t bytes(int slots) const;

  void allocate(Arena& arena, int first_slot, int end_slot);
  void release(int page);
  void release_from(int page);
  void write(const Kernels& kernels, int head, int slot, const float* vector);
  void move(int head, int from, int to);

 private:
  uint8_t* head_at(int head, int slot) { return pages_[slot / kPage] + head * head_bytes_; }

  int bits_, head_dim_, heads_;
  bool values_;
  size_t head_bytes_;
  std::vector<uint8_t*> pages_, spare_;
};

// Where keys or values have 4 bits, the first page and the latest two are also kept at 8 bits.
// Which copy a query reads depends on positions alone, so batching cannot change a result.
//
// ZipCache (He et al., 2024) reads a whole prompt at 8 bits while it tallies attention. Then each
// head swaps its most attended entries into the first pages, which stay precise. Keys carry their
// own position, so their order does not matter.
class LayerCache {
 public:
  LayerCache(const Shape& shape, const LayerShape& layer);

  static int precise_page(int position) { return position / kPage - 1; }

  // Entries below 16 bits are stored rotated.
  bool rotates_keys() const { return keys_.bits() < 16; }
  bool rotates_values() const { return values_.bits() < 16; }
  bool has_window() const { return keys_.bits() == 4 || values_.bits() == 4; }
  bool tallies() const { return !tallies_.empty(); }
  void describe(Attention& job);
  size_t bytes(int slots) const;

  void allocate(Arena& arena, int first_slot, int end_slot);
  void write(const Kernels& kernels, int head, int slot, int position, const float* key,
             const float* value);
  void move(int head, int from, int to);
  // Drops precise pages that neither `length` nor the `held` length needs.
  void slide_window(int length, int held);
  bool can_resume_at(int length) const;
  void truncate(int length);
  void start_tally(int heads);
  void keep_salient(int length, float share);

 private:
  template <class Self, class Visit> static void each_precise(Self& self, const Visit& visit);

  PageStore keys_, values_, precise_keys_, precise_values_;
  int sink_pages_ = 1;
  std::vector<std::vector<int>> positions_;  // [head][slot], where a key bias needs them
  std::vector<std::vector<float>> tallies_;  // [head][slot], while a prompt is being read
};

}  // namespace edgespec
