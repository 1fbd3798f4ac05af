#include "weights.h"

#include <algorithm>

#include "kernels/layout.h"

namespace edgespec {

Weights::Weights(const Shape& shape, int threads)
    : layers(shape.layers.size()), adapters(2 * layers.size()), norm(shape.hidden), arenas_(threads) {
  const int hidden = shape.hidden, queries = shape.heads * shape.head_dim;
  const int keys = shape.kv_heads * shape.head_dim;
  for (size_t i = 0; i < layers.size(); ++i) {
    LayerWeights& layer = layers[i];
    const std::string prefix = "layers." + std::to_string(i) + ".";
    declare(shape, prefix + "q", layer.q, queries, hidden);
    declare(shape, prefix + "k", layer.k, keys, hidden);
    declare(shape, prefix + "v", layer.v, keys, hidden);
    declare(shape, prefix + "o", layer.o, hidden, queries);
    declare(shape, prefix + "gate", layer.gate, shape.ffn, hidden);
    declare(shape, prefix + "up", layer.up, shape.ffn, hidden);
    declare(shape, prefix + "down", layer.down, hidden, shape.ffn);
    place({&layer.q, &layer.k, &layer.v}, false);
    place({&layer.o}, false);
    place({&layer.gate, &layer.up}, true);
    place({&layer.down}, false);
    layer.attention_norm.resize(hidden);
    layer.ffn_norm.resize(hidden);
    vectors_.insert({{prefix + "attention_norm", {&layer.attention_norm, hidden}},
                     {prefix + "ffn_norm", {&layer.ffn_norm, hidden}},
                     {prefix + "attention_out_norm", {&layer.attention_out_norm, hidden}},
                     {prefix + "ffn_out_norm", {&layer.ffn_out_norm, hidden}},
                     {prefix + "q_bias", {&layer.q_bias, queries}},
                     {prefix + "k_bias", {&layer.k_bias, keys}},
                     {prefix + "v_bias", {&layer.v_bias, keys}},
                     {prefix + "o_bias", {&layer.o_bias, hidden}},
                     {prefix + "q_norm", {&layer.q_norm, shape.head_dim}},
                     {prefix + "k_norm", {&layer.k_norm, shape.head_dim}}});
  }
  vectors_["norm"] = {&norm, hidden};
  if (shape.matrix_bits.count("head")) {
    declare(shape, "head", head_, shape.vocabulary, hidden);
    place({&head_}, false);
  }
  declare(shape, "embedding", embedding, shape.vocabulary, hidden);
  place({&embedding}, false);
  trimmed_head_.columns = hidden;
  trimmed_head_.bits = whole_head().bits;
  for (size_t sublayer = 0; sublayer < adapters.size(); ++sublayer) declare_adapter(shape, sublayer);
}

void Weights::declare_adapter(const Shape& shape, size_t sublayer) {
  const std::string prefix = "adapters." + std::to_string(sublayer) + ".";
  if (shape.adapter_rank == 0 || !shape.matrix_bits.count(prefix + "in")) return;
  Adapter& adapter = adapters[sublayer];
  declare(shape, prefix + "in", adapter.in, shape.adapter_rank, shape.hidden);
  declare(shape, prefix + "out", adapter.out, shape.hidden, shape.adapter_rank);
  place({&adapter.in}, false);
  place({&adapter.out}, false);
  adapter.norm = adapter.bias = adapter.carry = std::vector<float>(shape.hidden);
  vectors_.insert({{prefix + "norm", {&adapter.norm, shape.hidden}},
                   {prefix + "bias", {&adapter.bias, shape.hidden}},
                   {prefix + "carry", {&adapter.carry, shape.hidden}}});
}

void Weights::declare(const Shape& shape, const std::string& name, Matrix& matrix, int rows,
                      int columns) {
  const auto bits = shape.matrix_bits.find(name);
  require(bits != shape.matrix_bits.end(), "a weight matrix is missing");
  matrix = {rows, columns, bits->second, std::vector<uint8_t*>(divide_up(rows, kPanel))};
  matrices_[name] = &matrix;
}

// A stage's tasks take the matrices' panels one matrix after another, or one of each side by side.
void Weights::place(std::initializer_list<Matrix*> stage, bool side_by_side) {
  size_t tasks = 0;
  for (const Matrix* matrix : stage) tasks = (side_by_side ? 0 : tasks) + matrix->panels.size();
  const auto place_panel = [&](Matrix* matrix, size_t panel, size_t task) {
    const size_t thread = ((task + 1) * arenas_.size() - 1) / tasks;  // as Pool::run divides them
    matrix->panels[panel] = arenas_[thread].allocate(matrix->panel_bytes());
  };
  if (side_by_side) {
    for (size_t task = 0; task < tasks; ++task)
      for (Matrix* matrix : stage) place_panel(matrix, task, task);
    return;
  }
  size_t task = 0;
  for (Matrix* matrix : stage)
    for (size_t panel = 0; panel < matrix->panels.size(); ++panel)
      place_panel(matrix, panel, task++);
}

void Weights::set_vector(const std::string& name, const float* values, size_t size) {
  const auto found = vectors_.find(name);
  require(found != vectors_.end(), "no vector has this name");
  require(size == size_t(found->second.second), "a vector has the wrong size");
  found->second.first->assign(values, values + size);
}

void Weights::set_rows(Pool& pool, const std::string& name, int first_row, const uint8_t* values,
                       size_t value_bytes, const uint16_t* scales, size_t scale_count) {
  const auto found = matrices_.find(name);
  require(found != matrices_.end(), "no matrix has this name");
  Matrix& matrix = *found->second;
  const size_t row_bytes = matrix.stored_row_bytes(), rows = value_bytes / row_bytes;
  const size_t row_scales = matrix.bits == 16 ? 0 : matrix.columns / kBlock;
  require(first_row >= 0 && first_row % kPanel == 0 && first_row + rows <= size_t(matrix.rows),
          "the rows do not lie in the matrix");
  require(value_bytes == rows * row_bytes && scale_count == rows * row_scales,
          "the values and scales are not whole rows");
  // A slab lies in one huge page, so its threads would wait for each other while that is cleared.
  if (first_row == 0)
    pool.run(int(matrix.panels.size()), [&](int panel, int) {
      __atomic_fetch_or(matrix.panels[panel], 0, __ATOMIC_RELAXED);
    });
  pool.run(divide_up(int(rows), kPanel), [&](int panel, int) {
    const size_t row = size_t(panel) * kPanel;
    matrix.pack_panel(first_row / kPanel + panel, int(std::min<size_t>(kPanel, rows - row)),
                      values + row * row_bytes, scales + row * row_scales);
  });
}

void Weights::trim_head(int keep, const std::vector<int>& tokens) {
  const Matrix& whole = whole_head();
  require(keep >= 0 && keep <= trimmed_head_.rows && keep + tokens.size() <= size_t(whole.rows),
          "the trimmed head's size is out of range");
  for (int token : tokens) require(token >= 0 && token < whole.rows, "a token is out of range");
  while (trimmed_head_.panels.size() * kPanel < keep + tokens.size())
    trimmed_head_.panels.push_back(arenas_[0].allocate(whole.panel_bytes()));
  trimmed_head_.rows = keep;
  for (int token : tokens) trimmed_head_.copy_row(trimmed_head_.rows++, whole, token);
}

}  // namespace edgespec
