// The gated feed-forward block: down(activation(gate(x)) * up(x)).
#include "../pass.h"
#include "block.h"

namespace edgespec {
namespace {

class Dense final : public Block {
 public:
  Dense(const DenseShape& shape, const BlockSite& site) : shape_(shape) {
    Weights& weights = site.weights;
    const int hidden = site.model.hidden;
    weights.declare(site.name("gate"), gate_, shape.intermediate, hidden);
    weights.declare(site.name("up"), up_, shape.intermediate, hidden);
    weights.declare(site.name("down"), down_, hidden, shape.intermediate);
    weights.place({&gate_, &up_}, true);
    weights.place({&down_});
    weights.declare(site.name("ffn_norm"), norm_, hidden);
    weights.declare_optional(site.name("ffn_out_norm"), out_norm_, hidden);
  }

  void run(Pass& pass, float* stream) const override {
    const Activations input = pass.prepare(stream, gate_.columns, norm_.data());
    const Activations gated = pass.intermediate(shape_.intermediate);
    pass.each_panel(gate_, int(gate_.panels.size()), [&](int panel, Tile tile) {
      alignas(64) PanelOutput gate, up;
      pass.multiply(gate_, panel, input, tile, gate);
      pass.multiply(up_, panel, input, tile, up);
      for (int i = 0; i < tile.rows * kPanel; i += kPanel)
        pass.kernels.gate(gate + i, up + i, shape_.gelu, gate + i);
      pass.hand_on(gate, panel, tile, gated, down_);
    });
    pass.add_to_stream(stream, down_, gated, {}, out_norm_);
  }

 private:
  const DenseShape& shape_;
  Matrix gate_, up_, down_;
  Vector norm_, out_norm_;
};

}  // namespace

std::unique_ptr<Block> make_block(const DenseShape& shape, const BlockSite& site) {
  return std::make_unique<Dense>(shape, site);
}

}  // namespace edgespec
