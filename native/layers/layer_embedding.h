// Gemma 4's embeddings for each layer, and the factor with which its layers end.
#pragma once

#include "block.h"

namespace edgespec {

// Mixes each row's looked-up embeddings, in Pass::layer_inputs, with a projection of its usual one.
class LayerInputs {
 public:
  void declare(Weights& weights, const Shape& shape);
  void run(Pass& pass, const float* stream) const;

 private:
  Matrix projection_;
  Vector norm_;
};

// Whatever a layer does after its two sublayers. Most models do nothing.
std::unique_ptr<Block> make_layer_end(const BlockSite& site);

}  // namespace edgespec
