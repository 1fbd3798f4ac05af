// A decoder's architecture. It mirrors Architecture in edgespec/bundle/manifest.py.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace edgespec {

struct Rotary {
  std::vector<float> frequencies;
  float scale = 1;
};

struct LayerShape {
  int window = 0;   // 0 sees everything
  int rotary = -1;  // -1 does not turn
  int key_bits = 16, value_bits = 16;
  // Empty, or [kv_heads][head_dim]: a bias of the keys' rotated channels that is too large to be
  // rounded with them. The cache holds keys without it, and attention adds its share of the scores.
  std::vector<float> key_bias = {};
};

struct Shape {
  int hidden = 0, ffn = 0, heads = 0, kv_heads = 0, head_dim = 0, vocabulary = 0, context = 0;
  float norm_epsilon = 0, attention_scale = 1, embedding_scale = 1;
  float attention_softcap = 0, logit_softcap = 0;
  bool gelu = false;
  float salient_share = 0;  // of a prompt's tokens, which a 4-bit cache keeps precise (ZipCache)
  int adapter_rank = 0;
  std::vector<LayerShape> layers;
  std::vector<Rotary> rotaries;
  std::map<std::string, int> matrix_bits;  // by tensor name; no "head" means a tied one

  // Throws std::invalid_argument unless the kernels can run it.
  void check() const;
};

// Throws std::invalid_argument with the message unless the condition holds.
void require(bool condition, const char* message);

}  // namespace edgespec
