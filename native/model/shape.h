// A decoder's architecture. It mirrors edgespec/bundle/manifest.py.
#pragma once

#include <map>
#include <string>
#include <vector>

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
};

struct DenseShape {
  int intermediate = 0;
  bool gelu = false;
};

struct LayerShape {
  AttentionShape mixer;
  DenseShape ffn;
};

struct Shape {
  int hidden = 0, vocabulary = 0, context = 0;
  float norm_epsilon = 0, embedding_scale = 1, logit_softcap = 0;
  float salient_share = 0;  // of a prompt's tokens, which a 4-bit cache keeps precise (ZipCache)
  int adapter_rank = 0;
  std::vector<LayerShape> layers;
  std::vector<Rope> ropes;
  std::map<std::string, std::string> formats;  // of each matrix; no "head" means a tied one
  // Of a trained draft head: the width of the target's states, which its matrix "fuse" reads. Its
  // one layer's attention then reads Segment::inputs, which are twice as wide as the stream.
  int fused = 0;

  int attention_inputs() const { return fused ? 2 * hidden : hidden; }

  // Throws std::invalid_argument unless the kernels can run it.
  void check() const;
};

// Throws std::invalid_argument with the message unless the condition holds.
void require(bool condition, const char* message);

}  // namespace edgespec
