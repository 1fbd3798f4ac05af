// A decoder's architecture. It mirrors edgespec/bundle/manifest.py.
#pragma once

#include <map>
#include <string>
#include <variant>
#include <vector>

#include "../kernels/kernels.h"

namespace edgespec {

struct Rope {
  std::vector<float> frequencies;
  float scale = 1;
};

struct AttentionShape {
  int heads = 0, kv_heads = 0, head_dim = 0;
  float scale = 1, softcap = 0;
  int window = 0;  // 0 sees everything
  int rope = -1;   // an index into Shape::ropes, or -1 for none
  int key_bits = 16, value_bits = 16;
  // Empty, or [kv_heads][head_dim]: a bias of the keys' rotated channels that is too large to be
  // rounded with them. The cache holds keys without it, and attention adds its share of the scores.
  std::vector<float> key_bias = {};
  int kv_source = -1;  // the layer whose keys and values it reads, if it has none of its own
  bool gated = false;  // each head's query is followed by a gate on its output
  bool keys_as_values = false, normalizes_values = false;
  // Queries grow by 1 + growth * log(1 + floor(position / period)).
  float query_growth = 0;
  int query_period = 1;
};

struct ConvolutionShape {
  int taps = 0;
};

// Value head i has key head i % key_heads.
struct DeltaShape {
  int key_heads = 0, value_heads = 0, key_dim = 0, value_dim = 0, taps = 0;

  int channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
  int padded_values() const { return (value_dim + kPanel - 1) / kPanel * kPanel; }
  // A token's record is its channels, each key head's key, and each value head's delta and decay.
  size_t key_at(int head) const { return channels() + size_t(head) * key_dim; }
  size_t delta_at(int head) const { return key_at(key_heads) + size_t(head) * (padded_values() + 16); }
};

// What a sequence keeps of a recurrent layer, in floats.
struct Recurrence {
  int taps;
  size_t record, state;
};

struct DenseShape {
  int intermediate = 0;
  Activation activation = {};
};

struct ExpertsShape {
  int count = 0, used = 0;
  DenseShape each, shared;  // no shared expert if that has no width
  bool sigmoid = false;     // of the router's logits, in place of a softmax
  bool normalized = true;   // the chosen experts' weights sum to `scale`
  float scale = 1;
};

struct LayerShape {
  std::variant<AttentionShape, ConvolutionShape, DeltaShape> mixer;
  std::variant<DenseShape, ExpertsShape> ffn;

  const AttentionShape* attention() const { return std::get_if<AttentionShape>(&mixer); }
  bool remembers() const { return !attention() || attention()->kv_source < 0; }
};

struct Shape {
  int hidden = 0, vocabulary = 0, context = 0;
  float norm_epsilon = 0, embedding_scale = 1, logit_softcap = 0;
  float salient_share = 0;  // of a prompt's tokens, which a 4-bit cache keeps precise (ZipCache)
  int adapter_rank = 0;
  std::vector<LayerShape> layers;
  std::vector<Rope> ropes;
  std::map<std::string, std::string> formats;  // of each matrix; no "head" means a tied one
  int layer_embedding = 0;  // the width of each layer's own embedding, if it has one
  // A trained draft head has a matrix "fuse", which makes its stream of this many values.
  int fused = 0;
  int unfused = 0;              // the rows of its matrix "unfuse", if it has one
  bool wide_attention = false;  // its one layer's attention reads inputs twice as wide as the stream
  bool borrows_cache = false;   // every `kv_source` is a layer of its target

  int attention_inputs() const { return wide_attention ? 2 * hidden : hidden; }
  // Of Segment::inputs.
  int input_width() const { return wide_attention ? 2 * hidden : int(layers.size()) * layer_embedding; }
  Recurrence recurrence(size_t layer) const;
  // Whether a row may leave sublayers out.
  bool can_skip() const;

  // Throws std::invalid_argument unless the kernels can run it.
  void check(const Shape* target) const;
};

// Throws std::invalid_argument with the message unless the condition holds.
void require(bool condition, const char* message);

}  // namespace edgespec
