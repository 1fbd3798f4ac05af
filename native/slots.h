// Which slot of one layer's cache holds which token. A token that skipped the layer has none, so
// entries lie close together and skipping saves real memory.
#pragma once

#include <algorithm>
#include <vector>

namespace edgespec {

class Slots {
 public:
  int committed() const { return int(positions_.size()); }
  int pending() const { return pending_; }
  // Counted from the end of the committed slots, or -1.
  int of_node(int node) const { return of_node_[node]; }
  int first_from(int position) const {
    return int(std::lower_bound(positions_.begin(), positions_.end(), position) - positions_.begin());
  }

  // After this, neither `add` nor `keep` allocates.
  void reserve(size_t nodes) {
    if (of_node_.capacity() < nodes) of_node_.reserve(2 * nodes);
    const size_t slots = positions_.size() + nodes;
    if (positions_.capacity() < slots) positions_.reserve(2 * slots);
  }
  void add(bool stored) { of_node_.push_back(stored ? pending_++ : -1); }
  void keep(int position) { positions_.push_back(position); }
  void drop_pending() { of_node_.clear(), pending_ = 0; }
  void truncate(int position) { positions_.resize(first_from(position)), drop_pending(); }

 private:
  std::vector<int> positions_, of_node_;
  int pending_ = 0;
};

}  // namespace edgespec
