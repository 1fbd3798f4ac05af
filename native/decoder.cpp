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
      weights_(shape_, pool_->threads()),
      slots_(shape_.layers.size()),
      misses_(2 * shape_.layers.size()),
      all_angles_(shape_.rotaries.size()) {
  for (const LayerShape& layer : shape_.layers) caches_.emplace_back(shape_, layer);
  truncate(0);
}

size_t Decoder::kv_bytes() const {
  size_t bytes = 0;
  for (size_t i = 0; i < caches_.size(); ++i) bytes += caches_[i].bytes(slots_[i].committed());
  return bytes;
}

void Decoder::forward(const std::vector<int>& tokens, const std::vector<int>& parents, int outputs,
                      float* logits, const Depth& depth) {
  require(!tokens.empty() && tokens.size() <= kMaxRows, "a pass takes from 1 to 64 tokens");
  require(parents.size() == tokens.size(), "each token needs a parent");
  require(outputs >= 0 && size_t(outputs) <= tokens.size(), "more outputs than tokens");
  require(pending_.size() + tokens.size() <= kMaxPending, "the pending tree is too large");
  std::vector<Node> nodes = pending_;
  for (size_t row = 0; row < tokens.size(); ++row) {
    require(tokens[row] >= 0 && tokens[row] < shape_.vocabulary, "a token is out of range");
    const int parent = parents[row];
    require(parent >= -1 && parent < int(nodes.size()), "a parent must come before its child");
    bool whole = true;
    for (size_t i = 0; depth.steps && i < sublayers(); ++i) {
      const int taken = step(depth, row, i);
      require(taken == kRun || taken == kSkip || (taken <= kCarry && weights_.adapters[i].in.bits),
              "a step is unknown, or lacks its adapter");
      whole = whole && taken < kSkip;
    }
    nodes.push_back({parent, parent < 0 ? 1 : nodes[parent].depth + 1, whole});
    require(length_ + nodes.back().depth <= shape_.context, "a path overruns the context");
  }
  begin_pass(nodes, depth);
  pending_ = std::move(nodes);

  float* stream = stream_.data();
  const size_t values = size_t(pass_rows_) * shape_.hidden;
  if (depth.stream) {
    std::copy_n(depth.stream, values, stream);
  } else {
    for (int row = 0; row < pass_rows_; ++row)
      weights_.embedding.read_row(tokens[row], stream + size_t(row) * shape_.hidden);
    for (size_t i = 0; i < values; ++i) stream[i] *= shape_.embedding_scale;
  }

  const bool only_caching = outputs == 0 && !depth.steps && !depth.stream && !caches_.back().tallies();
  for (size_t sublayer = 0; sublayer < sublayers(); ++sublayer) {
    if (only_caching && sublayer + 2 == sublayers()) {  // the rest only feeds the logits
      select_rows(sublayer, depth);
      rows_ = pass_rows_;
      return cache_rows(sublayer / 2, stream);
    }
    run_sublayer(sublayer, depth);
  }
  if (depth.stream) std::copy_n(stream, values, depth.stream);
  project_logits(outputs, logits);
}

// Everything that allocates happens here, so that the pass itself cannot fail.
void Decoder::begin_pass(const std::vector<Node>& nodes, const Depth& depth) {
  const size_t first = pending_.size(), rows = nodes.size() - first, hidden = shape_.hidden;
  pass_rows_ = int(rows);
  running_.reserve(rows), firsts_.reserve(rows), path_starts_.reserve(rows + 1);
  for (size_t layer = 0; layer < caches_.size(); ++layer) {
    select_rows(2 * layer, depth);
    const int used = slots_[layer].committed() + slots_[layer].pending();
    if (!running_.empty()) caches_[layer].allocate(cache_memory_, used, used + int(running_.size()));
    slots_[layer].reserve(nodes.size());
  }
  for (size_t sublayer = 0; sublayer < sublayers(); ++sublayer)
    if (carries(sublayer, depth)) misses_[sublayer].resize((nodes.size() + 1) * hidden);

  const size_t queries = shape_.heads * shape_.head_dim, narrow = rows * std::max(hidden, queries);
  const size_t wide = rows * std::max(shape_.ffn, shape_.adapter_rank);
  for (Scratch<float>* scratch : {&stream_, &gathered_, &estimates_}) scratch->reserve(rows * hidden);
  qkv_.reserve(rows * (queries + 2 * shape_.kv_heads * shape_.head_dim));
  mixed_.reserve(narrow);
  narrow_ = {narrow_values_.reserve(narrow), narrow_blocks_.reserve(narrow / kBlock)};
  wide_ = {wide_values_.reserve(wide), wide_blocks_.reserve(wide / kBlock)};
  // The extra line keeps the queries' rows out of each other's cache sets.
  score_stride_ = size_t(divide_up(length_ + int(nodes.size()), kPage)) * kPage + kLine / sizeof(float);
  scores_.reserve(score_stride_ * kMaxQueries * pool_->threads());

  size_t steps = 0;
  float* angles = angles_.reserve(rows * shape_.rotaries.size() * kMaxHeadDim);
  for (size_t node = first; node < nodes.size(); ++node) {
    steps += nodes[node].depth;
    for (const Rotary& rotary : shape_.rotaries) {
      rotary_angles(rotary, length_ + nodes[node].depth - 1, angles, angles + kMaxHeadDim / 2);
      angles += kMaxHeadDim;
    }
  }
  extend_angles(length_ + int(nodes.size()));
  paths_.reserve(steps);
  for (size_t layer = 0; layer < caches_.size(); ++layer)
    for (size_t row = 0; row < rows; ++row) slots_[layer].add(!skips(depth, row, 2 * layer));
}

void Decoder::extend_angles(int positions) {
  for (const LayerShape& layer : shape_.layers) {
    if (layer.key_bias.empty()) continue;
    const Rotary& rotary = shape_.rotaries[layer.rotary];
    const size_t pairs = rotary.frequencies.size();
    std::vector<float>& angles = all_angles_[layer.rotary];
    for (size_t end = angles.size(); end < 2 * pairs * positions; end += 2 * pairs) {
      angles.resize(end + 2 * pairs);
      rotary_angles(rotary, int(end / (2 * pairs)), &angles[end], &angles[end + pairs]);
    }
  }
}

void Decoder::trace_paths(size_t layer) {
  const Slots& slots = slots_[layer];
  const int window = shape_.layers[layer].window;
  paths_.clear(), firsts_.clear();
  path_starts_.assign(1, 0);
  for (int row : running_) {
    const int last = int(pending_.size()) - pass_rows_ + row;
    const int earliest = window ? length_ + pending_[last].depth - window : 0;  // a position
    int first = window ? slots.first_from(earliest) : 0;
    for (int node = last; node >= 0; node = pending_[node].parent) {
      if (slots.of_node(node) < 0) continue;
      paths_.push_back(slots.of_node(node));
      first += length_ + pending_[node].depth - 1 < earliest;
    }
    std::reverse(paths_.begin() + path_starts_.back(), paths_.end());
    path_starts_.push_back(int(paths_.size()));
    firsts_.push_back(first);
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
  const auto settle = [&](int layer, int) {
    Slots& slots = slots_[layer];
    const int committed = slots.committed();
    for (int i = 0; i < kept; ++i) {
      if (slots.of_node(path[i]) < 0) continue;
      const int from = committed + slots.of_node(path[i]), to = slots.committed();
      for (int head = 0; from != to && head < shape_.kv_heads; ++head)
        caches_[layer].move(head, from, to);
      slots.keep(length_ + i);
    }
  };
  if (parent >= kept) pool_->run(int(caches_.size()), settle);
  else for (int layer = 0; layer < int(caches_.size()); ++layer) settle(layer, 0);  // nothing moves

  for (int node : path) {
    if (whole_ == length_ && pending_[node].whole) ++whole_;
    ++length_;
  }
  if (whole_ < length_) held_ = whole_;  // no rewind can end later
  keep_misses(parent);
  drop_pending();
  for (size_t i = 0; i < caches_.size(); ++i) caches_[i].slide_window(slots_[i].committed(), held_);
}

void Decoder::drop_pending() {
  pending_.clear();
  for (Slots& slots : slots_) slots.drop_pending();
}

int Decoder::truncate(int length) {
  require(length >= 0, "the length is negative");
  length = shape_.salient_share > 0 ? 0 : std::min(length, whole_);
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
  for (Slots& slots : slots_) slots.truncate(length);
  for (std::vector<float>& misses : misses_) misses.clear();
  return held_ = whole_ = length_ = length;
}

void Decoder::end_prompt() {
  keep_misses(-1);
  drop_pending();
  for (size_t i = 0; i < caches_.size(); ++i)
    if (caches_[i].tallies()) caches_[i].keep_salient(slots_[i].committed(), shape_.salient_share);
}

}  // namespace edgespec
