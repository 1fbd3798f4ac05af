#include "shape.h"

#include <cmath>
#include <stdexcept>

#include "kernels/kernels.h"

namespace edgespec {
namespace {

constexpr int kMaxWidth = 1 << 18, kMaxVocabulary = 1 << 21, kMaxContext = 1 << 24;
constexpr int kMaxHeads = 1024, kMaxLayers = 1024;

bool within(int value, int most) { return value >= 1 && value <= most; }
bool whole_blocks(int width) { return within(width, kMaxWidth) && width % kBlock == 0; }
bool known_bits(int bits) { return bits == 4 || bits == 8 || bits == 16; }

}  // namespace

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

void Shape::check() const {
  require(within(head_dim, kMaxHeadDim), "the head size must be from 1 to 256");
  require(within(heads, kMaxHeads) && within(kv_heads, heads) && heads % kv_heads == 0,
          "the query heads must be a multiple of the key heads");
  require(whole_blocks(hidden) && whole_blocks(ffn) && whole_blocks(heads * head_dim),
          "the hidden, feed-forward and attention widths must be multiples of 32");
  require(adapter_rank == 0 || whole_blocks(adapter_rank),
          "the adapters' rank must be a multiple of 32");
  require(within(vocabulary, kMaxVocabulary), "the vocabulary size is out of range");
  require(within(context, kMaxContext), "the context length is out of range");
  require(!layers.empty() && layers.size() <= kMaxLayers, "the layer count is out of range");
  require(salient_share >= 0 && salient_share <= 1, "the salient share is out of range");
  for (const LayerShape& layer : layers) {
    require(layer.window >= 0, "a window is negative");
    require(layer.rotary >= -1 && layer.rotary < int(rotaries.size()), "a rotary is missing");
    require(known_bits(layer.key_bits) && known_bits(layer.value_bits),
            "cache entries must have 4, 8 or 16 bits");
    require(layer.key_bias.empty() ||
                (layer.rotary >= 0 && layer.key_bias.size() == size_t(kv_heads) * head_dim),
            "a key bias needs a rotary, and a value for each channel");
  }
  for (const Rotary& rotary : rotaries) {
    require(2 * rotary.frequencies.size() <= size_t(head_dim), "a rotary is wider than a head");
    for (float frequency : rotary.frequencies)
      require(std::fabs(frequency) <= 1024, "a rotary frequency is out of range");
  }
  for (const auto& [name, bits] : matrix_bits)
    require(known_bits(bits), "weights must have 4, 8 or 16 bits");
}

}  // namespace edgespec
