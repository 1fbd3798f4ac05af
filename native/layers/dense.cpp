#include "dense.h"

namespace edgespec {

FeedForward::FeedForward(const DenseShape& shape, const BlockSite& site) : shape_(shape) {
  Weights& weights = site.weights;
  const int hidden = site.model.hidden;
  weights.declare(site.name("gate"), gate_, shape.intermediate, hidden);
  weights.declare(site.name("up"), up_, shape.intermediate, hidden);
  weights.declare(site.name("down"), down_, hidden, shape.intermediate);
  weights.place({&gate_, &up_}, Weights::kInterleaved);
  weights.place({&down_});
}

void FeedForward::add_to(float* sums, Pass& pass, const Activations& input, const Vector& out_norm) const {
  const Activations gated = pass.intermediate(shape_.intermediate);
  pass.each_panel(gate_, int(gate_.panels.size()), [&](int panel, Tile tile) {
    alignas(64) PanelOutput gate, up;
    pass.multiply(gate_, panel, input, tile, gate);
    pass.multiply(up_, panel, input, tile, up);
    pass.kernels.activate(shape_.activation, gate, up, tile.rows * kPanel, gate);
    pass.hand_on(gate, panel, tile, gated, down_);
  });
  pass.add_to_stream(sums, down_, gated, {}, out_norm);
}

namespace {

class Dense final : public Block {
 public:
  Dense(const DenseShape& shape, const BlockSite& site) : network_(shape, site) {
    site.weights.declare(site.name("ffn_norm"), norm_, site.model.hidden);
    site.weights.declare_optional(site.name("ffn_out_norm"), out_norm_, site.model.hidden);
  }

  void run(Pass& pass, float* stream) const override {
    network_.add_to(stream, pass, pass.prepare(stream, pass.shape.hidden, norm_.data()), out_norm_);
  }

 private:
  FeedForward network_;
  Vector norm_, out_norm_;
};

}  // namespace

std::unique_ptr<Block> make_block(const DenseShape& shape, const BlockSite& site) {
  return std::make_unique<Dense>(shape, site);
}

}  // namespace edgespec
