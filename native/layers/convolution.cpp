// LFM2's gated short convolution: o(c * convolve(b * x)), where b, c and x come from one product.
#include "../pass.h"
#include "block.h"
#include "lineage.h"

namespace edgespec {
namespace {

class Convolution final : public Block {
 public:
  Convolution(const ConvolutionShape& shape, const BlockSite& site) : taps_(shape.taps), layer_(site.layer) {
    Weights& weights = site.weights;
    const int hidden = site.model.hidden;
    weights.declare(site.name("conv_in"), in_, 3 * hidden, hidden);
    weights.declare(site.name("o"), o_, hidden, hidden);
    weights.place({&in_});
    weights.place({&o_});
    weights.declare(site.name("attention_norm"), norm_, hidden);
    weights.declare_transposed(site.name("conv"), conv_, hidden, taps_);
  }

  void run(Pass& pass, float* stream) const override {
    remember(pass, stream);
    pass.add_to_stream(stream, o_, pass.prepare(pass.mixed.data(), o_.columns, nullptr), {}, {});
  }

  void remember(Pass& pass, const float* stream) const override {
    pass.project({{&in_}}, pass.prepare(stream, in_.columns, norm_.data()));
    pass.mixed.reserve(pass.rows.size() * o_.columns);
    pass.each_span([&](const Span& span) { mix(pass, span); });
  }

 private:
  void mix(Pass& pass, const Span& span) const {
    RecurrentCache& cache = span.sequence.recurrent(layer_);
    cache.add_records(span.sequence.pages(), span.sequence.pending().size());
    const size_t hidden = o_.columns;
    pass.each_share(span.end - span.first, int(hidden), [&](int first, int count) {
      for (int row = span.first; row < span.end; ++row) {
        const float *b = pass.projected.data() + 3 * row * hidden + first, *c = b + hidden, *x = c + hidden;
        float* own = cache.record(pass.rows[row].node) + first;
        for (int i = 0; i < count; ++i) own[i] = b[i] * x[i];
        const float* records[kMaxTaps];
        trace_taps(span.sequence, cache, pass.rows[row].node, taps_, records);
        float* out = pass.mixed.data() + row * hidden + first;
        pass.kernels.convolve(records, taps_, conv_.data(), hidden, first, count, out);
        for (int i = 0; i < count; ++i) out[i] *= c[i];
      }
    });
    cache.note_folded(span.sequence.settled());
  }

  const int taps_, layer_;
  Matrix in_, o_;
  Vector norm_, conv_;
};

}  // namespace

std::unique_ptr<Block> make_block(const ConvolutionShape& shape, const BlockSite& site) {
  return std::make_unique<Convolution>(shape, site);
}

}  // namespace edgespec
