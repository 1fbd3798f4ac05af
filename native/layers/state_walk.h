// The order in which a tree's nodes go through a recurrent state: depth first, with a copy of the
// state at each branch. Each node then meets the very arithmetic of plain decoding.
#pragma once

#include <vector>

#include "../cache/sequence.h"

namespace edgespec {

class StateWalk {
 public:
  // Slot 0 is the sequence's own state, and the others are scratch.
  struct Move {
    int node;  // numbered as for RecurrentCache::record
    int from;
    int to;  // the slot that gets the state after the node, or -1 to compute the node's output
  };

  // The nodes from `first_new` on are those of this pass.
  void plan(const Sequence& sequence, int last_folded, int first_new) {
    const std::vector<Sequence::Node>& nodes = sequence.pending();
    const int root = sequence.settled() - 1;
    moves.clear(), slots = 0;
    for (int node = last_folded + 1; node <= root; ++node) {
      if (node >= first_new) moves.push_back({node, 0, -1});
      moves.push_back({node, 0, 0});
    }
    // Both lists are indexed from the committed end, -1. Older nodes with no new descendant stay out.
    first_child_.assign(nodes.size() + 1, -1), next_sibling_.resize(nodes.size() + 1);
    for (int node = int(nodes.size()) - 1; node > root; --node) {
      if (node < first_new && first_child_[node + 1] < 0) continue;
      int& first = first_child_[nodes[node].parent + 1];
      next_sibling_[node + 1] = first, first = node;
    }
    for (enter(root, 0, first_new); !waiting_.empty();) {
      const Move move = waiting_.back();
      waiting_.pop_back();
      moves.push_back(move);
      slots = std::max(slots, move.to);
      enter(move.node, move.to, first_new);
    }
  }

  std::vector<Move> moves;
  int slots = 0;  // of scratch

 private:
  // The child that waits longest is the last to need the slot, and may overwrite it.
  void enter(int parent, int slot, int first_new) {
    bool overwrites = slot > 0;
    for (int node = first_child_[parent + 1]; node >= 0; node = next_sibling_[node + 1]) {
      if (node >= first_new) moves.push_back({node, slot, -1});
      if (first_child_[node + 1] < 0) continue;
      waiting_.push_back({node, slot, overwrites ? slot : slot + 1});
      overwrites = false;
    }
  }

  std::vector<int> first_child_, next_sibling_;
  std::vector<Move> waiting_;
};

}  // namespace edgespec
