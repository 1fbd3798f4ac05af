// The models of the kernel check. Between them they reach every branch of the kernels.
#pragma once

#include "random_model.h"

namespace edgespec {

struct CheckModel {
  const char* name;
  Shape shape;
  Extras extras;
};

struct Heads {
  int queries, keys, size;
};

struct Cached {
  int window, rope, key_bits, value_bits;
};

inline LayerShape small_layer(Heads heads, Cached cached, int intermediate = 96) {
  return {AttentionShape{heads.queries, heads.keys, heads.size, 0.125f, 0, cached.window, cached.rope,
                         cached.key_bits, cached.value_bits},
          DenseShape{intermediate}};
}

inline AttentionShape& attention_of(LayerShape& layer) { return std::get<AttentionShape>(layer.mixer); }
inline DenseShape& dense_of(LayerShape& layer) { return std::get<DenseShape>(layer.ffn); }

// The matrices take their bits from the list in turn.
inline Shape small_shape(Heads heads, std::vector<Cached> layers, std::vector<int> bits, bool tied) {
  Shape shape;
  shape.hidden = 64, shape.vocabulary = 139, shape.context = 512, shape.norm_epsilon = 1e-5f;
  for (Cached layer : layers) shape.layers.push_back(small_layer(heads, layer));
  shape.ropes = {{{}, 1}, {{1, 0.25f, 0.01f}, 1.25f}};  // the second rotates part of a head
  for (float frequency = 1; int(shape.ropes[0].frequencies.size()) < heads.size / 2;
       frequency *= 0.75f)
    shape.ropes[0].frequencies.push_back(frequency);
  size_t turn = 0;
  for (const std::string& name : matrix_names(shape, tied)) shape.formats[name] = format_of(bits[turn++ % bits.size()]);
  return shape;
}

inline std::vector<CheckModel> check_models() {
  Shape capped = small_shape({1, 1, 96}, {{40, 1, 4, 8}, {0, -1, 16, 4}}, {4, 8, 16}, true);
  capped.embedding_scale = 8, capped.logit_softcap = 5;
  for (LayerShape& layer : capped.layers)
    dense_of(layer).activation = {Activation::kGelu}, attention_of(layer).softcap = 2;
  Shape wide = small_shape({2, 1, 16}, {{0, 0, 8, 16}}, {8, 4, 4}, false);
  wide.hidden = 160;  // wide enough for threads to share the quantising of a prompt
  Shape biased = small_shape({4, 2, 24}, {{0, 0, 8, 8}, {70, 1, 4, 4}}, {8}, false);
  for (LayerShape& layer : biased.layers)
    for (int i = 0; i < 2 * 24; ++i) attention_of(layer).key_bias.push_back(i % 5 == 1 ? float(i - 20) : 0);
  Shape uneven = small_shape({2, 2, 16}, {{0, 0, 16, 8}, {}}, {4, 8}, true);
  uneven.layers[1] = small_layer({1, 1, kMaxHeadDim}, {0, 0, 8, 4}, 32);
  Shape mixed = small_shape({2, 1, 16}, {{0, 0, 16, 16}}, {4}, true);
  mixed.hidden = 256, mixed.vocabulary = 107, dense_of(mixed.layers[0]).intermediate = 32;
  mixed.formats = {{"embedding", "Q6_K"},     {"layers.0.q", "Q4_K"},      {"layers.0.k", "Q5_K"},
                   {"layers.0.v", "IQ4_XS"},  {"layers.0.o", "Q5_1"},      {"layers.0.gate", "MXFP4"},
                   {"layers.0.up", "Q5_0"},   {"layers.0.down", "BF16"}};
  Shape hybrid = small_shape({2, 1, 16}, {{}, {0, 1, 8, 8}, {}}, {4, 8, 16}, true);
  hybrid.layers[0].mixer = DeltaShape{2, 4, 11, 40, 4}, hybrid.layers[2].mixer = ConvolutionShape{3};
  attention_of(hybrid.layers[1]).gated = true;
  hybrid.layers[0].ffn = ExpertsShape{5, 2, {32, {Activation::kClamped, 1, 1.7f}}, {32}};
  hybrid.layers[1].ffn = ExpertsShape{3, 1, {64}, {}, true, false, 1.5f};
  Shape sharing = small_shape({2, 1, 16}, {{20, 0, 4, 4}, {20, 0, 4, 4}}, {4}, true);
  sharing.layer_embedding = 32, attention_of(sharing.layers[1]).kv_source = 0;
  AttentionShape& source = attention_of(sharing.layers[0]);
  source.keys_as_values = source.normalizes_values = true, source.query_growth = 0.3f, source.query_period = 50;
  return {
      {"hybrid", hybrid, {true, true}},
      {"shared cache", sharing, {false, true}},
      {"GGUF types", mixed, {}},
      {"4-bit", small_shape({2, 1, 64}, {{0, 0, 16, 16}, {0, 0, 4, 4}}, {4}, true), {}},
      {"8-bit", biased, {true}},
      {"16-bit", small_shape({2, 2, 16}, {{0, 0, 4, 4}, {9, 0, 16, 16}}, {16}, false), {true, true}},
      {"capped", capped, {false, true}},
      {"uneven layers", uneven, {}},
      {"extreme codes", wide, {false, false, true}},
  };
}

}  // namespace edgespec
