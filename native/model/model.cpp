#include "model.h"

#include "../kernels/layout.h"

namespace edgespec {

Model::Model(Shape given, Packed packed) : shape(std::move(given)), weights(shape) {
  shape.check();
  if (shape.fused) {
    weights.declare("fuse", fuse, shape.hidden, shape.fused);
    weights.place({&fuse});
  }
  for (size_t layer = 0; layer < shape.layers.size(); ++layer) {
    const BlockSite site{weights, shape, int(layer)};
    sublayers.push_back(make_block(shape.layers[layer].mixer, site));
    sublayers.push_back(make_block(shape.layers[layer].ffn, site));
  }
  weights.declare("norm", norm, shape.hidden);
  if (weights.has("head")) {
    weights.declare("head", head_, shape.vocabulary, shape.hidden);
    weights.place({&head_});
  }
  weights.declare("embedding", embedding, shape.vocabulary, shape.hidden);
  weights.place({&embedding});
  adapters.resize(sublayers.size());
  for (size_t i = 0; i < adapters.size(); ++i) adapters[i].declare(weights, shape, i);
  weights.map(packed);
}

void Model::check_tokens(const std::vector<int>& tokens) const {
  for (int token : tokens) require(token >= 0 && token < shape.vocabulary, "a token is out of range");
}

void Model::trim_head(const std::vector<int>& tokens) {
  require(tokens.size() <= size_t(shape.vocabulary), "the trimmed head is too large");
  check_tokens(tokens);
  Matrix head{0, shape.hidden, whole_head().format, {}};
  const size_t panels = divide_up(int(tokens.size()), kPanel);
  auto memory = panels ? std::make_unique<Mapping>(panels * head.panel_bytes(), true) : nullptr;
  for (size_t i = 0; i < panels; ++i) head.panels.push_back(memory->data() + i * head.panel_bytes());
  for (int token : tokens) head.copy_row(head.rows++, whole_head(), token);
  trimmed_head_ = std::move(head), trimmed_memory_ = std::move(memory);
}

}  // namespace edgespec
