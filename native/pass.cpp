// The stages of a pass. Threads divide outputs and never a sum, so their number changes no bit.
#include <algorithm>

#include "decoder.h"
#include "kernels/layout.h"

namespace edgespec {
namespace {

// Below this many values, waking the other threads costs more than it saves.
constexpr int kParallelValues = 8192;

using PanelOutput = float[Decoder::kMaxRows * kPanel];

int panel_width(const Matrix& matrix, int panel) {
  return std::min(kPanel, matrix.rows - panel * kPanel);
}

void add_bias(const std::vector<float>& bias, const Matrix& matrix, int panel, int rows,
              float* out) {
  if (bias.empty()) return;
  for (int row = 0; row < rows; ++row)
    for (int i = 0; i < panel_width(matrix, panel); ++i)
      out[row * kPanel + i] += bias[panel * kPanel + i];
}

void copy_out(const float* out, int rows, int width, float* target, size_t stride) {
  for (int row = 0; row < rows; ++row, out += kPanel, target += stride) {
    if (width == kPanel) std::memcpy(target, out, sizeof(float) * kPanel);
    else std::memcpy(target, out, sizeof(float) * width);
  }
}

}  // namespace

void Decoder::run_rows(size_t sublayer, float* stream) {
  const LayerWeights& layer = weights_.layers[sublayer / 2];
  if (sublayer % 2 == 0) {
    cache_rows(sublayer / 2, stream);
    attend(sublayer / 2);
    prepare(mixed_.data(), layer.o.columns, nullptr);
    add_to_stream(stream, layer.o, narrow_, layer.o_bias, layer.attention_out_norm);
  } else {
    prepare(stream, shape_.hidden, layer.ffn_norm.data());
    widen(layer);
    add_to_stream(stream, layer.down, wide_, {}, layer.ffn_out_norm);
  }
}

void Decoder::cache_rows(size_t layer, const float* stream) {
  prepare(stream, shape_.hidden, weights_.layers[layer].attention_norm.data());
  project_qkv(weights_.layers[layer]);
  store_keys(layer);
}

void Decoder::estimate_updates(const Adapter& adapter) {
  rows_ = pass_rows_;
  prepare(stream_.data(), shape_.hidden, adapter.norm.data());
  pool_->run(adapter.in.rows / kPanel, [&](int panel, int) {
    alignas(64) PanelOutput out;
    multiply(adapter.in, panel, narrow_, out);
    if (adapter.out.bits == 16)
      copy_out(out, rows_, kPanel, wide_.values + panel * kPanel, adapter.in.rows);
    else
      kernels_.quantize(out, rows_, wide_.quantized + size_t(panel) * rows_, 1);
  });
  std::fill_n(estimates_.data(), size_t(rows_) * shape_.hidden, 0.0f);
  add_to_stream(estimates_.data(), adapter.out, wide_, adapter.bias, {});
}

// Makes x, normalised if there is a norm, the input of the next product.
void Decoder::prepare(const float* x, int columns, const float* norm) {
  const int blocks = columns / kBlock;
  const int tasks = rows_ * columns < kParallelValues ? 1 : std::min(pool_->threads(), blocks);
  pool_->run(tasks, [&](int task, int) {
    const int first = blocks * task / tasks, count = blocks * (task + 1) / tasks - first;
    for (int row = 0; row < rows_; ++row) {
      const float* source = x + size_t(row) * columns;
      float* values = narrow_.values + size_t(row) * columns + first * kBlock;
      if (norm)
        kernels_.normalize(source + first * kBlock,
                           kernels_.inverse_rms(source, columns, shape_.norm_epsilon),
                           norm + first * kBlock, count * kBlock, values);
      else
        std::memcpy(values, source + first * kBlock, sizeof(float) * count * kBlock);
      kernels_.quantize(values, count, narrow_.quantized + size_t(first) * rows_ + row, rows_);
    }
  });
}

void Decoder::multiply(const Matrix& matrix, int panel, const Activations& input,
                       float* out) const {
  kernels_.multiply({matrix.panels[panel], matrix.bits, matrix.columns / kBlock, rows_,
                     input.quantized, input.values, out});
}

void Decoder::project_qkv(const LayerWeights& layer) {
  const Matrix* matrices[] = {&layer.q, &layer.k, &layer.v};
  // The values' bias is added after attention, whose weights sum to 1, and so is never rounded.
  const std::vector<float> none, *biases[] = {&layer.q_bias, &layer.k_bias, &none};
  const size_t stride = layer.q.rows + 2 * layer.k.rows;
  pool_->run(int(layer.q.panels.size() + 2 * layer.k.panels.size()), [&](int panel, int) {
    float* target = qkv_.data();
    int part = 0;
    for (; panel >= int(matrices[part]->panels.size()); ++part) {
      panel -= int(matrices[part]->panels.size());
      target += matrices[part]->rows;
    }
    alignas(64) PanelOutput out;
    multiply(*matrices[part], panel, narrow_, out);
    add_bias(*biases[part], *matrices[part], panel, rows_, out);
    copy_out(out, rows_, panel_width(*matrices[part], panel), target + panel * kPanel, stride);
  });
}

// Normalises a query or key and turns it to its row's position.
void Decoder::place_head(size_t layer, int row, float* head, const std::vector<float>& norm) const {
  const int size = shape_.head_dim, rotary = shape_.layers[layer].rotary;
  if (!norm.empty())
    kernels_.normalize(head, kernels_.inverse_rms(head, size, shape_.norm_epsilon), norm.data(),
                       size, head);
  if (rotary >= 0) {
    const float* cosines =
        angles_.data() + (running_[row] * shape_.rotaries.size() + rotary) * kMaxHeadDim;
    kernels_.turn(head, cosines, cosines + kMaxHeadDim / 2,
                  int(shape_.rotaries[rotary].frequencies.size()));
  }
}

void Decoder::store_keys(size_t layer) {
  const int size = shape_.head_dim;
  const int first_slot = slots_[layer].committed() + slots_[layer].pending() - rows_;
  const size_t stride = size_t(shape_.heads + 2 * shape_.kv_heads) * size;
  LayerCache& cache = caches_[layer];
  pool_->run(shape_.kv_heads, [&](int head, int) {
    alignas(64) float key[kMaxHeadDim], value[kMaxHeadDim];
    for (int row = 0; row < rows_; ++row) {
      const float* source = qkv_.data() + row * stride + (shape_.heads + head) * size;
      std::copy_n(source, size, key);
      std::copy_n(source + shape_.kv_heads * size, size, value);
      place_head(layer, row, key, weights_.layers[layer].k_norm);
      if (cache.rotates_keys()) kernels_.hadamard(key, size);
      if (cache.rotates_values()) kernels_.hadamard(value, size);
      const int depth = pending_[pending_.size() - pass_rows_ + running_[row]].depth;
      cache.write(kernels_, head, first_slot + row, length_ + depth - 1, key, value);
    }
  });
}

void Decoder::attend(size_t layer) {
  trace_paths(layer);
  const int queries = rows_ * shape_.heads / shape_.kv_heads;
  // With few key heads, their queries are split further so that every thread has a fair share.
  const int wanted = divide_up(2 * pool_->threads(), shape_.kv_heads);
  const int parts = std::max(divide_up(queries, kMaxQueries), std::min(wanted, queries));
  const int together = caches_[layer].tallies() ? parts : 1;  // a head's tally is one sum
  pool_->run(shape_.kv_heads * parts / together, [&](int task, int thread) {
    for (int piece = task * together; piece < (task + 1) * together; ++piece) {
      const int first = queries * (piece % parts) / parts;
      const int end = queries * (piece % parts + 1) / parts;
      attend_queries(layer, piece / parts, first, end - first, thread);
    }
  });
}

// Two terms for each pair of channels that has a bias: its cosine, then its sine.
KeyBias Decoder::key_bias_of(size_t layer, int head, int* columns) const {
  const LayerShape& shape = shape_.layers[layer];
  KeyBias bias{};
  if (shape.key_bias.empty()) return bias;
  const int pairs = int(shape_.rotaries[shape.rotary].frequencies.size());
  const float* values = shape.key_bias.data() + head * shape_.head_dim;
  for (int pair = 0; pair < pairs; ++pair) {
    if (values[pair] == 0 && values[pairs + pair] == 0) continue;
    columns[bias.terms++] = pair;
    columns[bias.terms++] = pairs + pair;
  }
  bias.columns = columns, bias.angles = all_angles_[shape.rotary].data(), bias.width = 2 * pairs;
  return bias;
}

// A key head's queries are numbered row by row.
void Decoder::attend_queries(size_t layer, int head, int first, int count, int thread) {
  const int size = shape_.head_dim, committed = slots_[layer].committed();
  const int group = shape_.heads / shape_.kv_heads;
  const size_t stride = size_t(shape_.heads + 2 * shape_.kv_heads) * size;
  const float scale = shape_.attention_scale;
  LayerCache& cache = caches_[layer];
  alignas(64) float vectors[kMaxQueries][kMaxHeadDim], factors[kMaxQueries][kMaxHeadDim];
  Query queries[kMaxQueries];
  int columns[kMaxHeadDim];
  Attention job{};
  job.bias = key_bias_of(layer, head, columns), job.bias.factors = factors[0];
  for (int i = 0; i < count; ++i) {
    const int row = (first + i) / group, column = (head * group + (first + i) % group) * size;
    std::copy_n(qkv_.data() + row * stride + column, size, vectors[i]);
    place_head(layer, row, vectors[i], weights_.layers[layer].q_norm);
    for (int term = 0; term < job.bias.terms; term += 2) {
      const float *q = vectors[i], *bias = shape_.layers[layer].key_bias.data() + head * size;
      const int a = columns[term], b = columns[term + 1];
      factors[i][term] = (q[a] * bias[a] + q[b] * bias[b]) * scale;
      factors[i][term + 1] = (q[b] * bias[a] - q[a] * bias[b]) * scale;
    }
    if (cache.rotates_keys()) kernels_.hadamard(vectors[i], size);
    for (int d = 0; d < size; ++d) vectors[i][d] *= scale;
    const int depth = path_starts_[row + 1] - path_starts_[row];
    const int precise = std::min(LayerCache::precise_page(committed + depth - 1), committed / kPage);
    queries[i] = {vectors[i],
                  mixed_.data() + size_t(row) * shape_.heads * size + column,
                  firsts_[row],
                  cache.has_window() ? precise : 0,
                  paths_.data() + path_starts_[row],
                  depth};
  }
  job.head = head, job.head_dim = size, job.committed = committed;
  job.softcap = shape_.attention_softcap;
  job.queries = queries, job.count = count;
  job.scores = scores_.data() + thread * kMaxQueries * score_stride_, job.stride = score_stride_;
  cache.describe(job);
  kernels_.attend(job);
  if (cache.rotates_values())
    for (int i = 0; i < count; ++i) kernels_.hadamard(queries[i].out, size);
  const std::vector<float>& value_bias = weights_.layers[layer].v_bias;
  for (int i = 0; i < count && !value_bias.empty(); ++i)
    for (int d = 0; d < size; ++d) queries[i].out[d] += value_bias[head * size + d];
}

// A panel of gate and up is exactly one block of the next input, so it is quantised on the spot.
void Decoder::widen(const LayerWeights& layer) {
  pool_->run(shape_.ffn / kPanel, [&](int panel, int) {
    alignas(64) PanelOutput gate, up;
    multiply(layer.gate, panel, narrow_, gate);
    multiply(layer.up, panel, narrow_, up);
    for (int i = 0; i < rows_ * kPanel; i += kPanel)
      kernels_.gate(gate + i, up + i, shape_.gelu, gate + i);
    if (layer.down.bits == 16)
      copy_out(gate, rows_, kPanel, wide_.values + panel * kPanel, shape_.ffn);
    else
      kernels_.quantize(gate, rows_, wide_.quantized + size_t(panel) * rows_, 1);
  });
}

void Decoder::add_to_stream(float* stream, const Matrix& matrix, const Activations& input,
                            const std::vector<float>& bias, const std::vector<float>& norm) {
  const size_t hidden = shape_.hidden;
  pool_->run(int(matrix.panels.size()), [&](int panel, int) {
    alignas(64) PanelOutput out;
    multiply(matrix, panel, input, out);
    add_bias(bias, matrix, panel, rows_, out);
    if (!norm.empty()) return copy_out(out, rows_, kPanel, mixed_.data() + panel * kPanel, hidden);
    for (int row = 0; row < rows_; ++row) {
      float* target = stream + row * hidden + panel * kPanel;
      for (int i = 0; i < kPanel; ++i) target[i] += out[row * kPanel + i];
    }
  });
  if (norm.empty()) return;
  pool_->run(rows_, [&](int row, int) {
    float* update = mixed_.data() + row * hidden;
    kernels_.normalize(update, kernels_.inverse_rms(update, shape_.hidden, shape_.norm_epsilon),
                       norm.data(), shape_.hidden, update);
    for (size_t i = 0; i < hidden; ++i) stream[row * hidden + i] += update[i];
  });
}

void Decoder::project_logits(int outputs, float* logits) {
  if (outputs == 0) return;
  const float* last_rows = stream_.data() + size_t(pass_rows_ - outputs) * shape_.hidden;
  rows_ = outputs;
  prepare(last_rows, shape_.hidden, weights_.norm.data());
  const Matrix& head = weights_.head();
  pool_->run(divide_up(head.rows, kPanel), [&](int panel, int) {
    alignas(64) PanelOutput out;
    multiply(head, panel, narrow_, out);
    if (shape_.logit_softcap > 0) kernels_.softcap(out, rows_ * kPanel, shape_.logit_softcap);
    copy_out(out, rows_, panel_width(head, panel), logits + panel * kPanel, head.rows);
  });
}

}  // namespace edgespec
