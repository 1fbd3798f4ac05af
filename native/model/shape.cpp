#include "shape.h"

#include <cmath>
#include <stdexcept>

#include "../kernels/kernels.h"

namespace edgespec {
namespace {

constexpr int kMaxWidth = 1 << 18, kMaxVocabulary = 1 << 21, kMaxContext = 1 << 24;
constexpr int kMaxHeads = 1024, kMaxLayers = 1024;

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
}

void check_block(const DenseShape& dense, const Shape&) {
  require(whole_blocks(dense.intermediate), "the feed-forward width must be a multiple of 32");
}

}  // namespace

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

void Shape::check() const {
  require(whole_blocks(hidden), "the hidden width must be a multiple of 32");
  require(adapter_rank == 0 || whole_blocks(adapter_rank),
          "the adapters' rank must be a multiple of 32");
  require(fused == 0 || (whole_blocks(fused) && layers.size() == 1),
          "a draft head has one layer, and reads a multiple of 32 values");
  require(within(vocabulary, kMaxVocabulary), "the vocabulary size is out of range");
  require(within(context, kMaxContext), "the context length is out of range");
  require(!layers.empty() && layers.size() <= kMaxLayers, "the layer count is out of range");
  require(salient_share >= 0 && salient_share <= 1, "the salient share is out of range");
  for (const LayerShape& layer : layers) check_block(layer.mixer, *this), check_block(layer.ffn, *this);
  for (const Rope& rope : ropes) {
    require(2 * rope.frequencies.size() <= kMaxHeadDim, "a rope is wider than a head");
    for (float frequency : rope.frequencies)
      require(std::fabs(frequency) <= 1024, "a rope frequency is out of range");
  }
}

}  // namespace edgespec
