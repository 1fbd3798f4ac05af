// The attention block. Its products serve all rows at once, and each sequence reads its own cache.
#include <algorithm>

#include "../cache/sequence.h"
#include "../kernels/layout.h"
#include "../pass.h"
#include "block.h"
#include "scalar_math.h"

namespace edgespec {
namespace {

class SelfAttention final : public Block {
 public:
  SelfAttention(const AttentionShape& shape, const BlockSite& site)
      : shape_(shape), layer_(shape.kv_source < 0 ? site.layer : shape.kv_source) {
    Weights& weights = site.weights;
    const int hidden = site.model.hidden, size = shape.head_dim;
    const int queries = shape.heads * size, keys = shape.kv_heads * size;
    const int inputs = site.model.attention_inputs();
    weights.declare(site.name("q"), q_, queries * (1 + shape.gated), inputs);
    if (stores()) weights.declare(site.name("k"), k_, keys, inputs);
    if (stores() && !shape.keys_as_values) weights.declare(site.name("v"), v_, keys, inputs);
    weights.declare(site.name("o"), o_, hidden, queries);
    weights.place({&q_, &k_, &v_});
    weights.place({&o_});
    weights.declare(site.name("attention_norm"), norm_, hidden);
    weights.declare_optional(site.name("attention_out_norm"), out_norm_, hidden);
    weights.declare_optional(site.name("q_bias"), q_bias_, q_.rows);
    weights.declare_optional(site.name("k_bias"), k_bias_, keys);
    weights.declare_optional(site.name("v_bias"), v_bias_, keys);
    weights.declare_optional(site.name("o_bias"), o_bias_, hidden);
    weights.declare_optional(site.name("q_norm"), q_norm_, size);
    weights.declare_optional(site.name("k_norm"), k_norm_, size);
    weights.declare_optional(site.name("sinks"), sinks_, shape.heads);
    if (shape.normalizes_values) v_norm_.assign(size, 1);
  }

  void run(Pass& pass, float* stream) const override {
    project_and_store(pass, stream, true);
    float* mixed = pass.mixed.reserve(pass.rows.size() * o_.columns);
    pass.each_span([&](const Span& span) { attend(pass, span); });
    pass.add_to_stream(stream, o_, pass.prepare(mixed, o_.columns, nullptr), o_bias_, out_norm_);
  }

  void remember(Pass& pass, const float* stream) const override {
    project_and_store(pass, stream, false);
  }

  const float* adopt(Pass& pass, const float* entries) const override {
    if (!stores()) return entries;
    const size_t size = shape_.head_dim, side = shape_.kv_heads * pass.rows.size() * size;
    pass.each_span([&](const Span& span) {
      store(pass, span, [&](int head, int row, float* key, float* value) {
        const float* source = entries + (head * pass.rows.size() + row) * size;
        std::copy_n(source, size, key);
        std::copy_n(source + side, size, value);
        for (size_t d = 0; d < size && biases_output(); ++d) value[d] -= v_bias_[head * size + d];
      });
    });
    return entries + 2 * side;
  }

 private:
  // fill(head, row, key, value) makes each entry.
  template <class Fill> void store(Pass& pass, const Span& span, const Fill& fill) const {
    LayerCache& cache = cache_of(span);
    const int size = shape_.head_dim, end_slot = cache.slots.committed() + cache.slots.pending();
    const int first_slot = end_slot - (span.end - span.first);
    cache.make_writable(span.sequence.pages(), first_slot, end_slot);
    pass.pool.run(shape_.kv_heads, [&](int head, int) {
      alignas(64) float key[kMaxHeadDim], value[kMaxHeadDim];
      for (int row = span.first; row < span.end; ++row) {
        fill(head, row, key, value);
        if (cache.rotates_keys()) pass.kernels.hadamard(key, size);
        if (cache.rotates_values()) pass.kernels.hadamard(value, size);
        cache.write(pass.kernels, head, first_slot + row - span.first, pass.rows[row].position, key, value);
      }
    });
  }

  void project_and_store(Pass& pass, const float* stream, bool with_queries) const {
    const Activations input = pass.inputs ? pass.prepare(pass.inputs, q_.columns, nullptr)
                                          : pass.prepare(stream, q_.columns, norm_.data());
    pass.project({{with_queries ? &q_ : nullptr, &q_bias_},
                  {k_.format ? &k_ : nullptr, &k_bias_},
                  {v_.format ? &v_ : nullptr, biases_output() ? nullptr : &v_bias_}},
                 input);
    if (stores()) pass.each_span([&](const Span& span) { store_keys(pass, span, with_queries ? q_.rows : 0); });
  }

  bool stores() const { return shape_.kv_source < 0; }
  // Where attention's weights sum to 1, the values' bias is added after it, and so is never rounded.
  bool biases_output() const { return !v_bias_.empty() && sinks_.empty() && !shape_.normalizes_values; }
  int padded_head() const { return divide_up(shape_.head_dim, kStrip) * kStrip; }
  LayerCache& cache_of(const Span& span) const { return span.sequence.cache(layer_); }

  void place_head(const Pass& pass, int row, float* head, const Vector& norm) const;
  void store_keys(Pass& pass, const Span& span, size_t query_width) const;
  void trace_paths(Pass& pass, const Span& span) const;
  void attend(Pass& pass, const Span& span) const;
  KeyBias key_bias_of(const Pass& pass, int head, int* columns) const;
  void attend_queries(Pass& pass, const Span& span, int head, int first, int count, float* scores) const;

  const AttentionShape& shape_;
  const int layer_;  // whose cache it reads
  Matrix q_, k_, v_, o_;
  Vector norm_, out_norm_, q_bias_, k_bias_, v_bias_, o_bias_, q_norm_, k_norm_, v_norm_, sinks_;
};

// Normalises a query or key, and applies rope at its row's position.
void SelfAttention::place_head(const Pass& pass, int row, float* head, const Vector& norm) const {
  if (!norm.empty()) pass.normalize(head, shape_.head_dim, norm);
  if (shape_.rope < 0) return;
  const int pairs = int(pass.shape.ropes[shape_.rope].frequencies.size());
  const float* cosines = pass.angles.of_row(shape_.rope, pass.rows[row].index);
  pass.kernels.rope(head, cosines, cosines + pairs, pairs);
}

void SelfAttention::store_keys(Pass& pass, const Span& span, size_t query_width) const {
  const size_t width = query_width + k_.rows + v_.rows;
  const int size = shape_.head_dim;
  store(pass, span, [&](int head, int row, float* key, float* value) {
    const float* source = pass.projected.data() + row * width + query_width + head * size;
    std::copy_n(source, size, key);
    std::copy_n(source + v_.rows, size, value);  // the keys again, if it has no values
    if (!v_norm_.empty()) pass.normalize(value, size, v_norm_);
    place_head(pass, row, key, k_norm_);
  });
}

void SelfAttention::trace_paths(Pass& pass, const Span& span) const {
  const Slots& slots = cache_of(span).slots;
  const Sequence& sequence = span.sequence;
  pass.paths.clear(), pass.views.clear();
  for (int row = span.first; row < span.end; ++row) {
    const int last = pass.rows[row].node, start = int(pass.paths.size());
    const int earliest = shape_.window ? pass.rows[row].position + 1 - shape_.window : 0;
    int first = slots.first_from(earliest);
    if (last < 0) {  // it has no slot, so it looks back from the last committed one
      pass.paths.push_back(0);
      pass.views.push_back({start, 1, first, std::max(LayerCache::precise_page(slots.committed()), 0)});
      continue;
    }
    for (int node = last; node >= 0; node = sequence.pending()[node].parent) {
      if (slots.of_node(node) < 0) continue;
      pass.paths.push_back(slots.of_node(node));
      first += sequence.position(node) < earliest;
    }
    std::reverse(pass.paths.begin() + start, pass.paths.end());
    // A pending page is settled only if the path lies in it as it will once committed.
    const int depth = int(pass.paths.size()) - start;
    int in_place = 0;
    while (in_place < depth && pass.paths[start + in_place] == in_place) ++in_place;
    const int recent = std::min(LayerCache::precise_page(slots.committed() + depth - 1),
                                (slots.committed() + in_place) / kPage);
    // A tally needs all of a query's weights at once.
    pass.views.push_back({start, depth, first, cache_of(span).tallies() ? 0 : std::max(recent, 0)});
  }
}

void SelfAttention::attend(Pass& pass, const Span& span) const {
  trace_paths(pass, span);
  const int threads = pass.pool.threads();
  const int slots = cache_of(span).slots.committed() + cache_of(span).slots.pending();
  if (!shape_.key_bias.empty())
    pass.angles.extend_table(shape_.rope, span.sequence.length() + int(span.sequence.pending().size()));
  int recent_pages = 1;
  for (const Pass::View& view : pass.views)
    recent_pages = std::max(recent_pages, divide_up(slots, kPage) - view.recent_page);
  const int most = std::min(kMaxQueries, kMaxQueryValues / padded_head());
  const size_t scratch = most * (size_t(recent_pages) * kPage + kLine / sizeof(float));
  float* scores = pass.scores.reserve(scratch * threads);

  const int queries = (span.end - span.first) * (shape_.heads / shape_.kv_heads);
  // With few key heads, their queries are split further so that every thread has a fair share.
  const int wanted = divide_up(2 * threads, shape_.kv_heads);
  const int parts = std::max(divide_up(queries, most), std::min(wanted, queries));
  const int together = cache_of(span).tallies() ? parts : 1;  // a head's tally is one sum
  pass.pool.run(shape_.kv_heads * parts / together, [&](int task, int thread) {
    for (int piece = task * together; piece < (task + 1) * together; ++piece) {
      const int first = int(int64_t(queries) * (piece % parts) / parts);
      const int end = int(int64_t(queries) * (piece % parts + 1) / parts);
      attend_queries(pass, span, piece / parts, first, end - first, scores + thread * scratch);
    }
  });
}

// Two terms for each pair of channels that has a bias: its cosine, then its sine.
KeyBias SelfAttention::key_bias_of(const Pass& pass, int head, int* columns) const {
  KeyBias bias{};
  if (shape_.key_bias.empty()) return bias;
  const int pairs = int(pass.shape.ropes[shape_.rope].frequencies.size());
  const float* values = shape_.key_bias.data() + head * shape_.head_dim;
  for (int pair = 0; pair < pairs; ++pair) {
    if (values[pair] == 0 && values[pairs + pair] == 0) continue;
    columns[bias.terms++] = pair;
    columns[bias.terms++] = pairs + pair;
  }
  bias.columns = columns, bias.angles = pass.angles.table(shape_.rope), bias.width = 2 * pairs;
  return bias;
}

// A key head's queries are numbered row by row.
void SelfAttention::attend_queries(Pass& pass, const Span& span, int head, int first, int count,
                                   float* scores) const {
  const int size = shape_.head_dim, group = shape_.heads / shape_.kv_heads;
  const size_t width = q_.rows + k_.rows + v_.rows;
  const auto query_of = [&](int i) {  // and after it, its gate
    const int column = (head * group + (first + i) % group) * size * (1 + shape_.gated);
    return pass.projected.data() + (span.first + (first + i) / group) * width + column;
  };
  LayerCache& cache = cache_of(span);
  alignas(64) float vectors[kMaxQueryValues], factors[kMaxQueryValues];
  Query queries[kMaxQueries];
  int columns[kMaxHeadDim];
  Attention job{};
  job.bias = key_bias_of(pass, head, columns), job.bias.factors = factors;
  for (int i = 0; i < count; ++i) {
    const int row = span.first + (first + i) / group;
    const int own_head = head * group + (first + i) % group;
    float scale = shape_.scale;
    if (shape_.query_growth != 0)
      scale *= float(1 + shape_.query_growth * logarithm_of(1 + pass.rows[row].position / shape_.query_period));
    float* q = vectors + i * padded_head();
    std::fill(q + size, q + padded_head(), 0.0f);
    std::copy_n(query_of(i), size, q);
    place_head(pass, row, q, q_norm_);
    for (int term = 0; term < job.bias.terms; term += 2) {
      const float* bias = shape_.key_bias.data() + head * size;
      const int a = columns[term], b = columns[term + 1];
      factors[i * job.bias.terms + term] = (q[a] * bias[a] + q[b] * bias[b]) * scale;
      factors[i * job.bias.terms + term + 1] = (q[b] * bias[a] - q[a] * bias[b]) * scale;
    }
    if (cache.rotates_keys()) pass.kernels.hadamard(q, size);
    for (int d = 0; d < size; ++d) q[d] *= scale;
    const Pass::View& view = pass.views[row - span.first];
    queries[i] = {pass.mixed.data() + size_t(row) * o_.columns + own_head * size, view.first_slot,
                  view.recent_page, pass.paths.data() + view.path, view.depth};
    if (!sinks_.empty()) queries[i].sink = sinks_[own_head];
  }
  job.head = head, job.head_dim = size, job.softcap = shape_.softcap;
  job.queries = queries, job.vectors = vectors, job.count = count, job.scores = scores;
  cache.describe(job);
  job.committed -= pass.rows[span.first].node < 0;
  pass.kernels.attend(job);
  for (int i = 0; i < count; ++i) {
    if (cache.rotates_values()) pass.kernels.hadamard(queries[i].out, size);
    for (int d = 0; d < size && biases_output(); ++d) queries[i].out[d] += v_bias_[head * size + d];
    if (shape_.gated)
      pass.kernels.activate({Activation::kSigmoid}, query_of(i) + size, queries[i].out, size, queries[i].out);
  }
}

}  // namespace

std::unique_ptr<Block> make_block(const AttentionShape& shape, const BlockSite& site) {
  return std::make_unique<SelfAttention>(shape, site);
}

}  // namespace edgespec
