// One conversation's state on a model: committed tokens, and a tree of pending ones on top.
//
// A fork shares every page, and so costs little. One that is put aside is a checkpoint: it holds
// on to the precise pages, the window and the recurrent state of its position while the original
// moves on.
#pragma once

#include "../model/model.h"
#include "layer_cache.h"
#include "recurrent_cache.h"

namespace edgespec {

// Every call checks its arguments, and throws std::invalid_argument before changing anything.
class Sequence {
 public:
  struct Node {
    int parent, depth;
    bool whole;  // it ran every sublayer
  };

  Sequence(std::shared_ptr<const Model> model, std::shared_ptr<PagePool> pages,
           std::shared_ptr<Pool> pool);
  Sequence(Sequence&&) = default;

  const Model& model() const { return *model_; }
  Pool& pool() const { return *pool_; }
  int length() const { return length_; }
  bool is_whole() const { return whole_ == length_; }
  int position(int node) const { return length_ + pending_[node].depth - 1; }
  const std::vector<Node>& pending() const { return pending_; }
  // The first pending nodes, which recurrent states have taken in already.
  int settled() const { return settled_; }
  const Matrix& added_head() const { return added_head_; }
  int head_rows() const { return model_->head().rows + (model_->trimmed() ? added_head_.rows : 0); }
  size_t kv_bytes() const;
  // The memory that this holds and `other` does not.
  size_t bytes_beyond(const Sequence& other) const;
  // How near to `length` a rewind can come. It is less where pages have been given back, a state
  // has moved on or a token skipped a sublayer. ZipCache always goes back to 0.
  int reachable(int length) const;

  // Without the pending tree.
  Sequence fork();
  void commit(const std::vector<int>& path);
  // With settled nodes, that loses the committed tokens too.
  void drop_pending();
  // Returns the length reached.
  int truncate(int length);
  // Under ZipCache, compresses the committed tokens. Otherwise it does nothing.
  void end_prompt();
  // Keeps the first of the rows that this sequence has added to a trimmed head, and adds more.
  void extend_head(int keep, const std::vector<int>& tokens);

  // The pages of these committed tokens, from a page's start. Each follows a byte that says
  // whether it is there, since some have been given back. Recurrent states follow, if the tokens
  // are the last.
  std::vector<uint8_t> save_pages(int start, int end) const;
  // Into an empty sequence, which stays empty until `resume` commits as much as its pages allow.
  void load_pages(int start, int end, const uint8_t* bytes, size_t size);
  int resume(int length);

  // For a pass.
  void add_pending(const std::vector<Node>& nodes, int settled);
  PagePool& pages() { return *pages_; }
  LayerCache& cache(size_t layer) { return caches_[places_[layer]]; }
  RecurrentCache& recurrent(size_t layer) { return recurrent_[places_[layer]]; }
  bool tallies() const;
  // [hidden]: the sublayer's update less its adapter's, where it last ran on the way to the node.
  float* miss(size_t sublayer, int node);

 private:
  Sequence(const Sequence&) = default;
  void keep_misses(int node);
  void check_range(int start, int end, int most) const;

  std::shared_ptr<const Model> model_;
  std::shared_ptr<PagePool> pages_;
  std::shared_ptr<Pool> pool_;
  std::vector<LayerCache> caches_;
  std::vector<RecurrentCache> recurrent_;
  std::vector<size_t> places_;  // by layer, in one of those two
  std::vector<std::vector<float>> misses_;  // by sublayer, [1 + pending nodes][hidden]
  Matrix added_head_;
  std::vector<PageRef> head_pages_;
  int length_ = 0;
  int whole_ = 0;  // the committed tokens before the first that skipped anything
  std::vector<Node> pending_;
  int settled_ = 0;
};

}  // namespace edgespec
