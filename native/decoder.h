// One model and its cache: committed tokens, and a tree of pending ones on top of them.
#pragma once

#include <memory>
#include <vector>

#include "cache.h"
#include "pool.h"
#include "weights.h"

namespace edgespec {

// Every call checks its arguments, and throws std::invalid_argument before changing anything.
class Decoder {
 public:
  // A pass is no deeper than the precise window, which keeps prompts batch-invariant.
  static constexpr int kMaxRows = kPage;
  static constexpr int kMaxPending = 1 << 16;

  Decoder(std::shared_ptr<Pool> pool, const Kernels& kernels, Shape shape);

  Pool& pool() { return *pool_; }
  Weights& weights() { return weights_; }
  int length() const { return length_; }
  size_t kv_bytes() const;

  // Adds nodes to the pending tree, and writes [outputs][head rows] logits for the last of them.
  void forward(const std::vector<int>& tokens, const std::vector<int>& parents, int outputs,
               float* logits);
  void commit(const std::vector<int>& path);
  // Returns the length reached, which is less where the precise window has moved on.
  // ZipCache always goes back to 0.
  int truncate(int length);
  // Under ZipCache, compresses the committed tokens. Otherwise it does nothing.
  void end_prompt();

 private:
  struct Node {
    int parent, depth;
  };
  // The input of a product, in both forms that a panel may need.
  struct Activations {
    float* values;               // [rows][columns]
    ActivationBlock* quantized;  // [columns / kBlock][rows]
  };

  void begin_pass(const std::vector<Node>& nodes);
  void prepare(const float* x, int columns, const float* norm);
  void multiply(const Matrix& matrix, int panel, const Activations& input, float* out) const;
  void project_qkv(const LayerWeights& layer);
  void place_head(size_t layer, int row, float* head, const std::vector<float>& norm) const;
  void store_keys(size_t layer);
  void attend(size_t layer);
  void attend_queries(size_t layer, int head, int first, int count, int thread);
  void widen(const LayerWeights& layer);
  void add_to_stream(const Matrix& matrix, const Activations& input,
                     const std::vector<float>& bias, const std::vector<float>& norm);
  void project_logits(int outputs, float* logits);

  std::shared_ptr<Pool> pool_;
  const Kernels& kernels_;
  const Shape shape_;
  Weights weights_;
  Arena cache_memory_;
  std::vector<LayerCache> caches_;
  int length_ = 0;
  int held_ = 0;  // where the last rewind ended: the likeliest place for the next one
  std::vector<Node> pending_;

  // The pass in progress.
  int rows_ = 0;
  std::vector<int> paths_, path_starts_;  // each row's pending nodes, from the root down
  size_t score_stride_ = 0;
  Activations narrow_{}, wide_{};
  Scratch<float> stream_, qkv_, mixed_, narrow_values_, wide_values_, angles_, scores_;
  Scratch<ActivationBlock> narrow_blocks_, wide_blocks_;
};

}  // namespace edgespec
