#include "layer_embedding.h"

#include <cmath>

#include "../pass.h"

namespace edgespec {

void LayerInputs::declare(Weights& weights, const Shape& shape) {
  weights.declare("layer_projection", projection_, shape.input_width(), shape.hidden);
  weights.place({&projection_});
  weights.declare("layer_projection_norm", norm_, shape.layer_embedding);
}

void LayerInputs::run(Pass& pass, const float* stream) const {
  float* projected = pass.project({{&projection_}}, pass.prepare(stream, projection_.columns, nullptr));
  const int width = pass.shape.layer_embedding;
  const float shrink = 1 / std::sqrt(float(projection_.columns)), grow = std::sqrt(float(width));
  pass.each_row(projection_.rows, [&](int row) {
    for (size_t at = size_t(row) * projection_.rows, end = at + projection_.rows; at < end; at += width) {
      float *x = projected + at, *input = pass.layer_inputs.data() + at;
      for (int i = 0; i < width; ++i) x[i] *= shrink;
      pass.normalize(x, width, norm_);
      for (int i = 0; i < width; ++i) input[i] = (x[i] + grow * input[i]) * 0.70710678f;
    }
  });
}

namespace {

class LayerEnd final : public Block {
 public:
  explicit LayerEnd(const BlockSite& site) : layer_(site.layer) {
    Weights& weights = site.weights;
    const int hidden = site.model.hidden, width = site.model.layer_embedding;
    weights.declare_optional(site.name("output_scale"), scale_, 1);
    if (!width) return;
    weights.declare(site.name("embedding_gate"), gate_, width, hidden);
    weights.declare(site.name("embedding_out"), out_, hidden, width);
    weights.place({&gate_});
    weights.place({&out_});
    weights.declare(site.name("embedding_norm"), norm_, hidden);
  }

  void run(Pass& pass, float* stream) const override {
    if (gate_.format) add_embedding(pass, stream);
    if (scale_.empty()) return;
    const float scale = scale_[0];
    for (size_t i = 0, end = pass.rows.size() * pass.shape.hidden; i < end; ++i) stream[i] *= scale;
  }

 private:
  void add_embedding(Pass& pass, float* stream) const {
    const Activations input = pass.prepare(stream, gate_.columns, nullptr);
    const Activations gated = pass.intermediate(gate_.rows);
    const size_t stride = pass.shape.input_width();
    const float* inputs = pass.layer_inputs.data() + layer_ * gate_.rows;
    pass.each_panel(gate_, int(gate_.panels.size()), [&](int panel, Tile tile) {
      alignas(64) PanelOutput gate;
      pass.multiply(gate_, panel, input, tile, gate);
      for (int row = 0; row < tile.rows; ++row)
        pass.kernels.activate({Activation::kGelu}, gate + row * kPanel,
                              inputs + pass.rows[tile.first + row].index * stride + panel * kPanel, kPanel,
                              gate + row * kPanel);
      pass.hand_on(gate, panel, tile, gated, out_);
    });
    pass.add_to_stream(stream, out_, gated, {}, norm_);
  }

  const int layer_;
  Matrix gate_, out_;
  Vector norm_, scale_;
};

}  // namespace

std::unique_ptr<Block> make_layer_end(const BlockSite& site) { return std::make_unique<LayerEnd>(site); }

}  // namespace edgespec
