// The tree's bookkeeping. The arithmetic of a pass is in pass.cpp.
#include "decoder.h"

#include <algorithm>

#include "kernels/layout.h"
#include "rotary.h"

namespace edgespec {
namespace {

Shape checked(Shape shape) {
  shape.check();
  return shape;
}

}  // namespace

Decoder::Decoder(std::shared_ptr<Pool> pool, const Kernels& kernels, Shape shape)
    : pool_(std::move(pool)),
      kernels_(kernels),
      shape_(checked(std::move(shape))),
      weights_(shape_, pool_->threads()) {
  for (const LayerShape& layer : shape_.layers) caches_.emplace_back(shape_, layer);
  truncate(0);
}

size_t Decoder::kv_bytes() const {
  size_t bytes = 0;
  for (const LayerCache& cache : caches_) bytes += cache.bytes(length_);
  return bytes;
}

void Decoder::forward(const std::vector<int>& tokens, const std::vector<int>& parents, int outputs,
                      float* logits) {
  require(!tokens.empty() && tokens.size() <= kMaxRows, "a pass takes from 1 to 64 tokens");
  require(parents.size() == tokens.size(), "each token needs a parent");
  require(outputs >= 0 && size_t(outputs) <= tokens.size(), "more outputs than tokens");
  require(pending_.size() + tokens.size() <= kMaxPending, "the pending tree is too large");
  std::vector<Node> nodes = pending_;
  for (size_t row = 0; row < tokens.size(); ++row) {
    require(tokens[row] >= 0 && tokens[row] < shape_.vocabulary, "a token is out of range");
    const int parent = parents[row];
    require(parent >= -1 && parent < int(nodes.size()), "a parent must come before its child");
    nodes.push_back({parent, parent < 0 ? 1 : nodes[parent].depth + 1});
    require(length_ + nodes.back().depth <= shape_.context, "a path overruns the context");
  }
  begin_pass(nodes);
  pending_ = std::move(nodes);

  float* stream = stream_.data();
  for (int row = 0; row < rows_; ++row)
    weights_.embedding.read_row(tokens[row], stream + size_t(row) * shape_.hidden);
  for (size_t i = 0; i < size_t(rows_) * shape_.hidden; ++i) stream[i] *= shape_.embedding_scale;

  for (size_t index = 0; index < caches_.size(); ++index) {
    const LayerWeights& layer = weights_.layers[index];
    prepare(stream, shape_.hidden, layer.attention_norm.data());
    project_qkv(layer);
    store_keys(index);
    // The rest of the last layer only feeds the logits.
    if (outputs == 0 && index + 1 == caches_.size() && !caches_[index].tallies()) return;
    attend(index);
    prepare(mixed_.data(), layer.o.columns, nullptr);
    add_to_stream(layer.o, narrow_, layer.o_bias, layer.attention_out_norm);
    prepare(stream, shape_.hidden, layer.ffn_norm.data());
    widen(layer);
    add_to_stream(layer.down, wide_, {}, layer.ffn_out_norm);
  }
  project_logits(outputs, logits);
}

// Everything that allocates happens here, so that the pass itself cannot fail.
void Decoder::begin_pass(const std::vector<Node>& nodes) {
  const int first = int(pending_.size()), slots = length_ + int(nodes.size());
  rows_ = int(nodes.size()) - first;
  for (LayerCache& cache : caches_) cache.allocate(cache_memory_, length_ + first, slots);

  const size_t rows = rows_, queries = shape_.heads * shape_.head_dim;
  const size_t narrow = rows * std::max<size_t>(shape_.hidden, queries), wide = rows * shape_.ffn;
  stream_.reserve(rows * shape_.hidden);
  qkv_.reserve(rows * (queries + 2 * shape_.kv_heads * shape_.head_dim));
  mixed_.reserve(narrow);
  narrow_ = {narrow_values_.reserve(narrow), narrow_blocks_.reserve(narrow / kBlock)};
  wide_ = {wide_values_.reserve(wide), wide_blocks_.reserve(wide / kBlock)};
  // The extra line keeps the queries' rows out of each other's cache sets.
  score_stride_ = size_t(divide_up(slots, kPage)) * kPage + kLine / sizeof(float);
  scores_.reserve(score_stride_ * kMaxQueries * pool_->threads());

  paths_.clear();
  path_starts_.assign(1, 0);
  float* angles = angles_.reserve(rows * shape_.rotaries.size() * kMaxHeadDim);
  for (int row = 0; row < rows_; ++row) {
    const int depth = nodes[first + row].depth;
    paths_.resize(paths_.size() + depth);
    auto step = paths_.rbegin();
    for (int node = first + row; node >= 0; node = nodes[node].parent) *step++ = node;
    path_starts_.push_back(int(paths_.size()));
    for (const Rotary& rotary : shape_.rotaries) {
      rotary_angles(rotary, length_ + depth - 1, angles, angles + kMaxHeadDim / 2);
      angles += kMaxHeadDim;
    }
  }
}

void Decoder::commit(const std::vector<int>& path) {
  int parent = -1;
  for (int node : path) {
    require(node >= 0 && node < int(pending_.size()) && pending_[node].parent == parent,
            "the path is no chain from the root");
    parent = node;
  }
  const int kept = int(path.size());
  if (parent >= kept) {
    pool_->run(int(caches_.size()), [&](int layer, int) {
      for (int head = 0; head < shape_.kv_heads; ++head)
        for (int i = 0; i < kept; ++i)
          if (path[i] != i) caches_[layer].move(head, length_ + path[i], length_ + i);
    });
  }
  length_ += kept;
  pending_.clear();
  for (LayerCache& cache : caches_) cache.slide_window(length_, held_);
}

int Decoder::truncate(int length) {
  require(length >= 0, "the length is negative");
  length = shape_.salient_share > 0 ? 0 : std::min(length, length_);
  const auto resumable = [&](const LayerCache& cache) { return cache.can_resume_at(length); };
  while (!std::all_of(caches_.begin(), caches_.end(), resumable)) --length;
  for (LayerCache& cache : caches_) cache.truncate(length);
  for (size_t index = 0; shape_.salient_share > 0 && index < caches_.size(); ++index) {
    // A sliding window finds its entries by their slots, so those cannot be swapped.
    const LayerShape& layer = shape_.layers[index];
    if (layer.key_bits == 4 && layer.value_bits == 4 && layer.window == 0)
      caches_[index].start_tally(shape_.kv_heads);
  }
  pending_.clear();
  return held_ = length_ = length;
}

void Decoder::end_prompt() {
  pending_.clear();
  for (LayerCache& cache : caches_)
    if (cache.tallies()) cache.keep_salient(length_, shape_.salient_share);
}

}  // namespace edgespec
