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
  // Layers, whose outputs are wanted. One past the last is the state that the head reads. Where the
  // top layers share others' caches, only rows with outputs get that, and the others get zeros.
  std::vector<int> taps = {};
  float* tapped = nullptr;     // gets [taps][tokens][hidden]
  const float* inputs = nullptr;  // [tokens][Shape::input_width], exactly if there is any
  // The first tokens: a chain above all the rest, which will be committed and not rewound to.
  // Recurrent layers then need not keep their records.
  int settled = 0;
  // Exactly if the model borrows its cache. Each token then stands alone after this one's committed
  // tokens, and its own sequence stays as it is.
  Sequence* lender = nullptr;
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
  // Adds the segment's nodes with no arithmetic, from the keys and values that another engine
  // computed: for each layer that has its own, [key or value][kv_heads][tokens][head_dim].
  void adopt(const Segment& segment, const float* entries, size_t count);
  // A draft head's two products outside its layers.
  const Matrix& fusing(bool inverse) const;
  void multiply(const Matrix& matrix, const float* x, size_t rows, float* out);
  const Shape& shape() const { return model_->shape; }

 private:
  std::vector<Sequence::Node> checked_nodes(const Segment& segment) const;
  void enter(const Segment& segment, const std::vector<Sequence::Node>& nodes, float* stream);
  void run_layers(const std::vector<Segment>& segments, float* stream);
  void run_layer(size_t layer, float* stream);
  void run_for_outputs(const std::vector<Segment>& segments, size_t first_layer, float* stream);
  void hand_out(const std::vector<Segment>& segments, size_t layer, const float* stream);
  void project_logits(const std::vector<Segment>& segments, const float* stream);
  void project(const Matrix& head, const float* x, float* const* logits, int rows, int column);

  std::shared_ptr<const Model> model_;
  std::shared_ptr<Pool> pool_;
  Pass pass_;
  Scratch<float> stream_, output_stream_;
};

}  // namespace edgespec
