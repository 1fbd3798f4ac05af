#include "shape.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace edgespec {
namespace {

constexpr int kMaxWidth = 1 << 18, kMaxVocabulary = 1 << 21, kMaxContext = 1 << 24;
constexpr int kMaxHeads = 1024, kMaxLayers = 1024, kMaxExperts = 1024;

bool within(int value, int most) { return value >= 1 && value <= most; }
bool whole_blocks(int width) { return within(width, kMaxWidth) && width % kBlock == 0; }
bool cache_bits(int bits) { return bits == 4 || bits == 8 || bits == 16; }

void check_block(const AttentionShape& a, const Shape& model) {
  require(within(a.head_dim, kMaxHeadDim), "the head size must be from 1 to 512");
  require(within(a.heads, kMaxHeads) && within(a.kv_heads, a.heads) && a.heads % a.kv_heads == 0,
          "the query heads must be a multiple of the key heads");
  require(whole_blocks(a.heads * a.head_dim), "the attention width must be a multiple of 32");
  require(a.window >= 0, "a window is negative");
  require(a.rope >= -1 && a.rope < int(model.ropes.size()), "a rope is missing");
  require(a.rope < 0 || 2 * model.ropes[a.rope].frequencies.size() <= size_t(a.head_dim),
          "a rope is wider than a head");
  require(cache_bits(a.key_bits) && cache_bits(a.value_bits),
          "cache entries must have 4, 8 or 16 bits");
  require(a.key_bias.empty() || (a.rope >= 0 && a.key_bias.size() == size_t(a.kv_heads) * a.head_dim),
          "a key bias needs a rope, and a value for each channel");
  require(a.query_period >= 1, "the queries' period is out of range");
}

void check_source(const AttentionShape& a, const Shape& owner, size_t layers) {
  const AttentionShape* source = size_t(a.kv_source) < layers ? owner.layers[a.kv_source].attention() : nullptr;
  require(source && source->kv_source < 0 && source->kv_heads == a.kv_heads &&
              source->head_dim == a.head_dim && source->window == a.window && a.window != 1 &&
              source->key_bias.empty() &&
              a.key_bias.empty(),
          "a layer cannot read the cache that it is to share");
}

void check_block(const ConvolutionShape& convolution, const Shape&) {
  require(within(convolution.taps, kMaxTaps), "a convolution must have from 1 to 16 taps");
}

void check_block(const DeltaShape& d, const Shape& model) {
  check_block(ConvolutionShape{d.taps}, model);
  require(within(d.key_dim, kMaxHeadDim) && within(d.value_dim, kMaxHeadDim),
          "the head size must be from 1 to 512");
  require(within(d.value_heads, kMaxHeads) && within(d.key_heads, d.value_heads) &&
              d.value_heads % d.key_heads == 0,
          "the value heads must be a multiple of the key heads");
  require(whole_blocks(d.value_heads * d.value_dim), "the values' width must be a multiple of 32");
}

void check_block(const DenseShape& dense, const Shape&) {
  require(whole_blocks(dense.intermediate), "the feed-forward width must be a multiple of 32");
}

void check_block(const ExpertsShape& experts, const Shape& model) {
  require(within(experts.count, kMaxExperts) && within(experts.used, experts.count),
          "the number of experts is out of range");
  check_block(experts.each, model);
  if (experts.shared.intermediate) check_block(experts.shared, model);
}

}  // namespace

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

Recurrence Shape::recurrence(size_t layer) const {
  if (const auto* d = std::get_if<DeltaShape>(&layers[layer].mixer))
    return {d->taps, d->delta_at(d->value_heads), size_t(d->value_heads) * d->key_dim * d->padded_values()};
  return {std::get_if<ConvolutionShape>(&layers[layer].mixer)->taps, size_t(hidden), 0};
}

bool Shape::can_skip() const {
  const auto is_plain = [](const LayerShape& layer) { return layer.attention() && layer.remembers(); };
  return !fused && !layer_embedding && std::all_of(layers.begin(), layers.end(), is_plain);
}

void Shape::check(const Shape* target) const {
  require(whole_blocks(hidden), "the hidden width must be a multiple of 32");
  require(adapter_rank == 0 || whole_blocks(adapter_rank),
          "the adapters' rank must be a multiple of 32");
  require(fused == 0 || whole_blocks(fused), "a draft head reads a multiple of 32 values");
  require(unfused == 0 || whole_blocks(unfused), "a draft head gives a multiple of 32 values");
  require(!wide_attention || (layers.size() == 1 && !layer_embedding), "wide attention is for one layer");
  require(layer_embedding == 0 || whole_blocks(layer_embedding),
          "the layers' embeddings must be a multiple of 32 wide");
  require(!borrows_cache || target, "the target is missing");
  require(within(vocabulary, kMaxVocabulary), "the vocabulary size is out of range");
  require(within(context, kMaxContext), "the context length is out of range");
  require(!layers.empty() && layers.size() <= kMaxLayers, "the layer count is out of range");
  require(salient_share >= 0 && salient_share <= 1, "the salient share is out of range");
  for (size_t i = 0; i < layers.size(); ++i) {
    const auto check = [&](const auto& block) { check_block(block, *this); };
    std::visit(check, layers[i].mixer), std::visit(check, layers[i].ffn);
    require(!borrows_cache || !layers[i].remembers(), "a model that borrows its cache has none of its own");
    if (borrows_cache) check_source(*layers[i].attention(), *target, target->layers.size());
    else if (!layers[i].remembers()) check_source(*layers[i].attention(), *this, i);
  }
  for (const Rope& rope : ropes) {
    require(2 * rope.frequencies.size() <= kMaxHeadDim, "a rope is wider than a head");
    for (float frequency : rope.frequencies)
      require(std::fabs(frequency) <= 1024, "a rope frequency is out of range");
  }
}

}  // namespace edgespec
