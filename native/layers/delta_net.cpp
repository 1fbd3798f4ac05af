// Gated DeltaNet (Yang et al., 2024). For each value head, a token decays the state S, and then
// moves what S gives for its key towards its value:
//   delta = strength * (value - decay * S key),   S = decay * S + delta key^T,   output = S query.
#include "../pass.h"
#include "block.h"
#include "lineage.h"
#include "scalar_math.h"
#include "state_walk.h"

namespace edgespec {
namespace {

class DeltaNet final : public Block {
 public:
  DeltaNet(const DeltaShape& shape, const BlockSite& site) : shape_(shape), layer_(site.layer) {
    Weights& weights = site.weights;
    const int hidden = site.model.hidden, heads = shape.value_heads;
    weights.declare(site.name("delta_qkv"), qkv_, shape.channels(), hidden);
    weights.declare(site.name("delta_z"), z_, heads * shape.value_dim, hidden);
    weights.declare(site.name("delta_b"), b_, heads, hidden);
    weights.declare(site.name("delta_a"), a_, heads, hidden);
    weights.declare(site.name("o"), o_, hidden, z_.rows);
    weights.place({&qkv_, &z_, &b_, &a_});
    weights.place({&o_});
    weights.declare(site.name("attention_norm"), norm_, hidden);
    weights.declare_transposed(site.name("conv"), conv_, shape.channels(), shape.taps);
    weights.declare(site.name("delta_rate"), rates_, heads);
    weights.declare(site.name("delta_a_bias"), a_bias_, heads);
    weights.declare(site.name("delta_norm"), head_norm_, shape.value_dim);
  }

  void run(Pass& pass, float* stream) const override {
    remember(pass, stream);
    pass.add_to_stream(stream, o_, pass.prepare(pass.mixed.data(), o_.columns, nullptr), {}, {});
  }

  void remember(Pass& pass, const float* stream) const override {
    pass.project({{&qkv_}, {&z_}, {&b_}, {&a_}}, pass.prepare(stream, qkv_.columns, norm_.data()));
    pass.mixed.reserve(pass.rows.size() * o_.columns);
    StateWalk walk;
    pass.each_span([&](const Span& span) { mix(pass, span, walk); });
  }

 private:
  // One key head's work on one sequence's rows.
  struct Job {
    Pass& pass;
    const Span& span;
    const RecurrentCache& cache;
    const StateWalk& walk;
    int key_head;
    float *slots, *outputs, *queries;  // scratch
  };

  size_t strip_size() const { return size_t(shape_.key_dim) * kPanel; }
  size_t query_size() const { return shape_.key_dim + 2; }  // then its agreement and strength
  const float* projected(const Pass& pass, int row) const {
    return pass.projected.data() + size_t(row) * (qkv_.rows + z_.rows + 2 * b_.rows);
  }

  void mix(Pass& pass, const Span& span, StateWalk& walk) const {
    Sequence& sequence = span.sequence;
    RecurrentCache& cache = sequence.recurrent(layer_);
    cache.add_records(sequence.pages(), sequence.pending().size());
    walk.plan(sequence, cache.last_folded(), pass.rows[span.first].node);
    float* state = cache.state(sequence.pages(), cache.last_folded() + 1 < sequence.settled());
    const size_t rows = span.end - span.first, outputs = rows * shape_.padded_values();
    const size_t slots = walk.slots * strip_size();
    const size_t share = (slots + outputs + rows * query_size()) / kPanel * kPanel + kPanel;
    float* scratch = pass.scores.reserve(share * pass.pool.threads());
    pass.pool.run(shape_.key_heads, [&](int key_head, int thread) {
      float* own = scratch + thread * share;
      const Job job{pass, span, cache, walk, key_head, own, own + slots, own + slots + outputs};
      make_keys(job);
      for (int head = key_head; head < shape_.value_heads; head += shape_.key_heads) {
        make_values(job, head);
        walk_state(job, head, state + size_t(head) * shape_.key_dim * shape_.padded_values());
        finish(job, head);
      }
    });
    cache.note_folded(sequence.settled());
  }

  // Records some of a row's channels, and convolves them with its ancestors'.
  void convolve(const Job& job, int row, int first, int count, float* out) const {
    const int node = job.pass.rows[row].node;
    std::copy_n(projected(job.pass, row) + first, count, job.cache.record(node) + first);
    const float* records[kMaxTaps];
    trace_taps(job.span.sequence, job.cache, node, shape_.taps, records);
    job.pass.kernels.convolve(records, shape_.taps, conv_.data(), qkv_.rows, first, count, out);
    job.pass.kernels.activate({Activation::kSilu}, out, nullptr, count, out);
  }

  void make_keys(const Job& job) const {
    const Kernels& kernels = job.pass.kernels;
    const int size = shape_.key_dim;
    const auto to_length = [&](float* x, float length) {
      const float factor = length / std::sqrt(kernels.dot(x, x, size) + 1e-6f);
      for (int i = 0; i < size; ++i) x[i] *= factor;
    };
    for (int row = job.span.first; row < job.span.end; ++row) {
      float* query = job.queries + (row - job.span.first) * query_size();
      float* key = job.cache.record(job.pass.rows[row].node) + shape_.key_at(job.key_head);
      convolve(job, row, job.key_head * size, size, query);
      convolve(job, row, (shape_.key_heads + job.key_head) * size, size, key);
      to_length(query, 1 / std::sqrt(float(size)));
      to_length(key, 1);
      query[size] = kernels.dot(query, key, size);
    }
  }

  void make_values(const Job& job, int head) const {
    const int size = shape_.value_dim, padded = shape_.padded_values();
    for (int row = job.span.first; row < job.span.end; ++row) {
      float* value = job.cache.record(job.pass.rows[row].node) + shape_.delta_at(head);
      convolve(job, row, qkv_.rows - z_.rows + head * size, size, value);
      std::fill(value + size, value + padded, 0.0f);
      const float *b = projected(job.pass, row) + qkv_.rows + z_.rows + head, *a = b + b_.rows;
      value[padded] = float(exponential_of(rates_[head] * softplus_of(*a + a_bias_[head])));
      job.queries[(row - job.span.first) * query_size() + shape_.key_dim + 1] = sigmoid_of(*b);
    }
  }

  void walk_state(const Job& job, int head, float* state) const {
    const int size = shape_.key_dim, padded = shape_.padded_values();
    const int first_new = job.pass.rows[job.span.first].node;
    const size_t key_at = shape_.key_at(job.key_head), delta_at = shape_.delta_at(head);
    for (int column = 0; column < padded; column += kPanel, state += strip_size()) {
      const auto slot = [&](int index) { return index ? job.slots + (index - 1) * strip_size() : state; };
      for (const auto& [node, from, to] : job.walk.moves) {
        float* record = job.cache.record(node);
        const DeltaToken token{record + key_at, size, record[delta_at + padded], record + delta_at + column};
        if (to >= 0) {
          job.pass.kernels.advance_state(slot(from), token, slot(to));
          continue;
        }
        const float* query = job.queries + (node - first_new) * query_size();
        job.pass.kernels.read_state(slot(from), token, query, query[size], query[size + 1],
                                    job.outputs + size_t(node - first_new) * padded + column);
      }
    }
  }

  void finish(const Job& job, int head) const {
    const int size = shape_.value_dim;
    for (int row = job.span.first; row < job.span.end; ++row) {
      float* out = job.outputs + size_t(row - job.span.first) * shape_.padded_values();
      job.pass.normalize(out, size, head_norm_);
      job.pass.kernels.activate({Activation::kSilu}, projected(job.pass, row) + qkv_.rows + head * size, out,
                                size, job.pass.mixed.data() + size_t(row) * o_.columns + head * size);
    }
  }

  const DeltaShape& shape_;
  const int layer_;
  Matrix qkv_, z_, b_, a_, o_;
  Vector norm_, conv_, rates_, a_bias_, head_norm_;
};

}  // namespace

std::unique_ptr<Block> make_block(const DeltaShape& shape, const BlockSite& site) {
  return std::make_unique<DeltaNet>(shape, site);
}

}  // namespace edgespec
