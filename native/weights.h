// A model's tensors, packed in the order in which a pass reads them.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "matrix.h"
#include "memory.h"
#include "pool.h"
#include "shape.h"

namespace edgespec {

// The optional vectors are empty when the model has none.
struct LayerWeights {
  Matrix q, k, v, o, gate, up, down;
  std::vector<float> attention_norm, ffn_norm;
  std::vector<float> q_bias, k_bias, v_bias, o_bias, q_norm, k_norm;
  std::vector<float> attention_out_norm, ffn_out_norm;
};

// Estimates a sublayer's update as out(in(norm(x))) + bias. It is absent while `in` is.
struct Adapter {
  Matrix in, out;
  std::vector<float> norm, bias, carry;
};

class Weights {
 public:
  Weights(const Shape& shape, int threads);
  Weights(const Weights&) = delete;

  void set_vector(const std::string& name, const float* values, size_t size);
  // Rows as a bundle stores them, from a multiple of 32 on.
  void set_rows(Pool& pool, const std::string& name, int first_row, const uint8_t* values,
                size_t value_bytes, const uint16_t* scales, size_t scale_count);
  // Keeps the first rows of the trimmed head and appends these tokens' rows. With no rows left,
  // the whole head is used.
  void trim_head(int keep, const std::vector<int>& tokens);

  const Matrix& head() const { return trimmed_head_.rows > 0 ? trimmed_head_ : whole_head(); }

  std::vector<LayerWeights> layers;
  std::vector<Adapter> adapters;  // by sublayer
  Matrix embedding;
  std::vector<float> norm;

 private:
  const Matrix& whole_head() const { return head_.bits ? head_ : embedding; }
  void declare(const Shape& shape, const std::string& name, Matrix& matrix, int rows, int columns);
  void declare_adapter(const Shape& shape, size_t sublayer);
  void place(std::initializer_list<Matrix*> stage, bool side_by_side);

  Matrix head_, trimmed_head_;
  // One a thread, so that each thread reads a single stream from one product into the next.
  std::vector<Arena> arenas_;
  std::map<std::string, Matrix*> matrices_;
  std::map<std::string, std::pair<std::vector<float>*, int>> vectors_;  // with their sizes
};

}  // namespace edgespec
