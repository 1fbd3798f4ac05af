// One sequence's memory in a layer that has a convolution, and perhaps a state. A copy shares it.
//
// A state cannot forget a token. So a token first leaves only a record, which is all that its
// descendants need of it, and a later pass folds the committed records into the state. Until then
// the sequence can be rewound to any of them.
#pragma once

#include <algorithm>
#include <deque>
#include <vector>

#include "../model/shape.h"
#include "pages.h"

namespace edgespec {

class RecurrentCache {
 public:
  explicit RecurrentCache(const Recurrence& shape) : shape_(shape) {}

  int length() const { return first_ + int(committed_.size()); }
  // The last token in the state, numbered as for `record`.
  int last_folded() const { return folded_ - length() - 1; }
  bool can_resume_at(int length) const {
    return length == 0 || (folded_ <= length && length <= this->length());
  }
  // What the next token reads.
  size_t bytes() const {
    const size_t records = std::min(committed_.size(), size_t(shape_.taps - 1));
    return (state_ ? state_bytes() : 0) + records * record_bytes();
  }
  size_t bytes_beyond(const RecurrentCache& other) const;

  // Of a pending node, or from -1 down, of the committed tokens. Null before the first token.
  float* record(int node) const;
  void add_records(PagePool& pool, size_t pending_nodes);
  float* state(PagePool& pool, bool will_change);
  // The state now holds the committed tokens, and a chain of this many pending ones.
  void note_folded(int settled);

  void commit(const std::vector<int>& path);
  void drop_pending() { pending_.clear(); }
  void truncate(int length);

  void save(std::vector<uint8_t>& bytes) const;
  // What `save` wrote at this length. Returns its size, and with no pool only checks it.
  size_t load(PagePool* pool, int length, const uint8_t* bytes, size_t size);

 private:
  size_t record_bytes() const { return sizeof(float) * shape_.record; }
  size_t state_bytes() const { return sizeof(float) * shape_.state; }
  int first_needed(int folded) const { return std::max(folded - (shape_.taps - 1), 0); }
  void release_folded();

  Recurrence shape_;
  PageRef state_;  // null while it is zero
  int folded_ = 0;
  int first_ = 0;  // the position of the first committed record
  std::deque<PageRef> committed_;
  std::vector<PageRef> pending_;
};

}  // namespace edgespec
