// Which slot of one layer's cache holds which token. A token that skipped the layer has none, so
// entries lie close together and skipping saves real memory.
#pragma once

#include <algorithm>
#include <vector>

namespace edgespec {

class Slots {
 public:
  int committed() const { return unbroken_ + int(later_.size()); }
  int pending() const { return pending_; }
  // Counted from the end of the committed slots, or -1.
  int of_node(int node) const { return of_node_[node]; }
  int first_from(int position) const {
    if (position <= unbroken_) return std::max(position, 0);
    return unbroken_ + int(std::lower_bound(later_.begin(), later_.end(), position) - later_.begin());
  }

  // After this, `keep` does not allocate.
  void add(bool stored) {
    const size_t most = later_.size() + of_node_.size() + 1;
    if (later_.capacity() < most) later_.reserve(2 * most);
    of_node_.push_back(stored ? pending_++ : -1);
  }
  void keep(int position) {
    if (position == unbroken_) ++unbroken_;
    else later_.push_back(position);
  }
  void drop_pending() { of_node_.clear(), pending_ = 0; }
  // No token before `length` may have skipped the layer.
  void truncate(int length) { unbroken_ = length, later_.clear(), drop_pending(); }

 private:
  int unbroken_ = 0;        // the first slots, which hold the first positions
  std::vector<int> later_;  // the positions of the other committed slots
  std::vector<int> of_node_;
  int pending_ = 0;
};

}  // namespace edgespec
