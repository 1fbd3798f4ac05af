// A batch: the token trees of any number of sequences, run in one pass over the weights.
#pragma once

#include "cache/sequence.h"
#include "pass.h"

namespace edgespec {

// The nodes that one sequence adds to its pending tree.
struct Segment {
  Sequence* sequence;
  std::vector<int> tokens;
  std::vector<int> parents;  // each an earlier pending node, or -1
  int outputs = 0;
  float* logits = nullptr;         // gets [outputs][the sequence's head rows], for the last tokens
  const uint8_t* steps = nullptr;  // [tokens][sublayers]; null runs everything
  float* stream = nullptr;  // [tokens][hidden]: if given, replaces the embeddings and gets the result
  std::vector<int> taps = {};  // layers, whose outputs are wanted
  float* tapped = nullptr;     // gets [taps][tokens][hidden]
  const float* inputs = nullptr;  // [tokens][2 * hidden], exactly if the model is a draft head
};

class Batch {
 public:
  static constexpr int kMaxRows = 4096;
  static constexpr int kMaxPending = 1 << 16;

  Batch(std::shared_ptr<const Model> model, std::shared_ptr<Pool> pool, const Kernels& kernels);

  Pool& pool() { return *pool_; }
  // Throws std::invalid_argument before changing anything. If memory runs out, the sequences lose
  // their pending trees.
  void forward(const std::vector<Segment>& segments);
  // Makes a draft head's stream, [rows][hidden], of the target's states, [rows][fused].
  void fuse(const float* states, size_t rows, float* stream);
  const Shape& shape() const { return model_->shape; }

 private:
  std::vector<Sequence::Node> checked_nodes(const Segment& segment) const;
  void enter(const Segment& segment, const std::vector<Sequence::Node>& nodes, float* stream);
  void run_layers(const std::vector<Segment>& segments, float* stream);
  void project_logits(const std::vector<Segment>& segments, const float* stream);
  void project(const Matrix& head, const float* x, float* const* logits, int rows, int column);

  std::shared_ptr<const Model> model_;
  std::shared_ptr<Pool> pool_;
  Pass pass_;
  Scratch<float> stream_;
};

}  // namespace edgespec
