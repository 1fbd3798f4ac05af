// Weights. Once loaded they are only read, and any number of sequences share them.
#pragma once

#include "../layers/block.h"
#include "../layers/early_exit.h"
#include "../layers/layer_embedding.h"

namespace edgespec {

// Every call checks its arguments, and throws std::invalid_argument before changing anything.
class Model {
 public:
  // A draft head may borrow its target's cache, or, if it has no embedding, its target's head.
  explicit Model(Shape shape, Packed packed = {}, std::shared_ptr<const Model> target = nullptr);

  const Matrix& whole_head() const {
    return head_.format ? head_ : embedding.format ? embedding : target->whole_head();
  }
  const Matrix& head() const { return trimmed() ? trimmed_head_ : whole_head(); }
  bool trimmed() const { return trimmed_head_.rows > 0; }
  // VocabTrim: the head gives these tokens' logits alone. With none, it is whole again.
  void trim_head(const std::vector<int>& tokens);
  void check_tokens(const std::vector<int>& tokens) const;

  const Shape shape;
  const std::shared_ptr<const Model> target;
  Weights weights;
  // Sublayer 2i is layer i's mixer, and 2i + 1 its feed-forward part.
  std::vector<std::unique_ptr<Block>> sublayers;
  std::vector<Adapter> adapters;  // by sublayer
  std::vector<std::unique_ptr<Block>> layer_ends;
  LayerInputs layer_inputs;
  Matrix embedding, fuse, unfuse;
  Vector norm;

 private:
  Matrix head_, trimmed_head_;
  std::unique_ptr<Mapping> trimmed_memory_;
};

}  // namespace edgespec
