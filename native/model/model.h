// Weights. Once loaded they are only read, and any number of sequences share them.
#pragma once

#include "../layers/block.h"
#include "../layers/early_exit.h"

namespace edgespec {

// Every call checks its arguments, and throws std::invalid_argument before changing anything.
class Model {
 public:
  explicit Model(Shape shape, Packed packed = {});

  const Matrix& whole_head() const { return head_.format ? head_ : embedding; }
  const Matrix& head() const { return trimmed() ? trimmed_head_ : whole_head(); }
  bool trimmed() const { return trimmed_head_.rows > 0; }
  // VocabTrim: the head gives these tokens' logits alone. With none, it is whole again.
  void trim_head(const std::vector<int>& tokens);
  void check_tokens(const std::vector<int>& tokens) const;

  const Shape shape;
  Weights weights;
  // Sublayer 2i is layer i's mixer, and 2i + 1 its feed-forward part.
  std::vector<std::unique_ptr<Block>> sublayers;
  std::vector<Adapter> adapters;  // by sublayer
  Matrix embedding, fuse;
  Vector norm;

 private:
  Matrix head_, trimmed_head_;
  std::unique_ptr<Mapping> trimmed_memory_;
};

}  // namespace edgespec
