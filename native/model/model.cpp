#include "model.h"

#include "../kernels/layout.h"

namespace edgespec {

Model::Model(Shape given, Packed packed, std::shared_ptr<const Model> of)
    : shape(std::move(given)), target(std::move(of)), weights(shape) {
  shape.check(target ? &target->shape : nullptr);
  const auto declare = [&](const char* name, Matrix& matrix, int rows, int columns) {
    weights.declare(name, matrix, rows, columns);
    weights.place({&matrix});
  };
  if (shape.fused) declare("fuse", fuse, shape.hidden, shape.fused);
  if (shape.layer_embedding) layer_inputs.declare(weights, shape);
  for (size_t layer = 0; layer < shape.layers.size(); ++layer) {
    const BlockSite site{weights, shape, int(layer)};
    const auto add = [&](const auto& block) { sublayers.push_back(make_block(block, site)); };
    std::visit(add, shape.layers[layer].mixer), std::visit(add, shape.layers[layer].ffn);
    layer_ends.push_back(make_layer_end(site));
  }
  weights.declare("norm", norm, shape.hidden);
  if (weights.has("head")) declare("head", head_, shape.vocabulary, shape.hidden);
  if (weights.has("embedding") || !target) declare("embedding", embedding, shape.vocabulary, shape.hidden);
  require(whole_head().rows == shape.vocabulary && whole_head().columns == shape.hidden,
          "the target's head has another shape");
  if (shape.unfused) declare("unfuse", unfuse, shape.unfused, shape.hidden);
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
