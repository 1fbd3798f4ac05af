// One model and its cache: committed tokens, and a tree of pending ones on top of them.
#pragma once

#include <memory>
#include <vector>

#include "cache.h"
#include "pool.h"
#include "slots.h"
#include "weights.h"

namespace edgespec {

// What a row does at a sublayer. It mirrors Step in edgespec/backends/contract.py.
enum Step : uint8_t {
  kRun,
  kRefresh,  // runs it, and notes what the adapter would have missed
  kSkip,
  kAdapt,    // adds the adapter's estimate instead
  kCarry,    // adds that, and a share of the last miss
};

// Sublayer 2i is layer i's attention, and 2i + 1 its feed-forward half.
struct Depth {
  const uint8_t* steps = nullptr;  // [rows][sublayers]; null runs everything
  float* stream = nullptr;  // [rows][hidden]: if given, replaces the embeddings and gets the result
};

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
  size_t sublayers() const { return 2 * caches_.size(); }
  size_t hidden() const { return shape_.hidden; }

  // Adds nodes to the pending tree, and writes [outputs][head rows] logits for the last of them.
  void forward(const std::vector<int>& tokens, const std::vector<int>& parents, int outputs,
               float* logits, const Depth& depth = {});
  void commit(const std::vector<int>& path);
  // Returns the length reached, which is less where the precise window has moved on or a token
  // skipped a sublayer. ZipCache always goes back to 0.
  int truncate(int length);
  // Under ZipCache, compresses the committed tokens. Otherwise it does nothing.
  void end_prompt();

 private:
  struct Node {
    int parent, depth;
    bool whole;  // it ran every sublayer
  };
  // The input of a product, in both forms that a panel may need.
  struct Activations {
    float* values;               // [rows][columns]
    ActivationBlock* quantized;  // [columns / kBlock][rows]
  };

  int step(const Depth& depth, size_t row, size_t sublayer) const {
    return depth.steps ? depth.steps[row * sublayers() + sublayer] : int(kRun);
  }
  bool skips(const Depth& depth, size_t row, size_t sublayer) const {
    return step(depth, row, sublayer) >= kSkip;
  }
  void begin_pass(const std::vector<Node>& nodes, const Depth& depth);
  void drop_pending();
  void extend_angles(int positions);
  void trace_paths(size_t layer);

  bool any_row(size_t sublayer, const Depth& depth, Step step) const;
  bool carries(size_t sublayer, const Depth& depth) const;
  void select_rows(size_t sublayer, const Depth& depth);
  void run_sublayer(size_t sublayer, const Depth& depth);
  void keep_misses(int node);

  void run_rows(size_t sublayer, float* stream);
  void cache_rows(size_t layer, const float* stream);
  void estimate_updates(const Adapter& adapter);
  void prepare(const float* x, int columns, const float* norm);
  void multiply(const Matrix& matrix, int panel, const Activations& input, float* out) const;
  void project_qkv(const LayerWeights& layer);
  void place_head(size_t layer, int row, float* head, const std::vector<float>& norm) const;
  void store_keys(size_t layer);
  void attend(size_t layer);
  KeyBias key_bias_of(size_t layer, int head, int* columns) const;
  void attend_queries(size_t layer, int head, int first, int count, int thread);
  void widen(const LayerWeights& layer);
  void add_to_stream(float* stream, const Matrix& matrix, const Activations& input,
                     const std::vector<float>& bias, const std::vector<float>& norm);
  void project_logits(int outputs, float* logits);

  std::shared_ptr<Pool> pool_;
  const Kernels& kernels_;
  const Shape shape_;
  Weights weights_;
  Arena cache_memory_;
  std::vector<LayerCache> caches_;
  std::vector<Slots> slots_;
  // By sublayer, [1 + pending nodes][hidden]: its update less the adapter's, where it last ran.
  std::vector<std::vector<float>> misses_;
  // By rotary, [positions][cosines, then sines]. Only layers with a key bias need them.
  std::vector<std::vector<float>> all_angles_;
  int length_ = 0;
  int whole_ = 0;  // the committed tokens before the first that skipped anything
  int held_ = 0;  // where the last rewind ended: the likeliest place for the next one
  std::vector<Node> pending_;

  // The pass in progress.
  int pass_rows_ = 0;
  int rows_ = 0;                          // those that the present stage works on
  std::vector<int> running_;              // the pass's rows that run the present sublayer
  std::vector<int> paths_, path_starts_;  // their pending slots, from the root down
  std::vector<int> firsts_;               // where their windows start, among the slots they see
  size_t score_stride_ = 0;
  Activations narrow_{}, wide_{};
  Scratch<float> stream_, qkv_, mixed_, narrow_values_, wide_values_, angles_, scores_;
  Scratch<float> gathered_, estimates_;
  Scratch<ActivationBlock> narrow_blocks_, wide_blocks_;
};

}  // namespace edgespec
