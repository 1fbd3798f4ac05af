// The attention block. Its products serve all rows at once, and each sequence reads its own cache.
#include <algorithm>

#include "../cache/sequence.h"
#include "../kernels/layout.h"
#include "../pass.h"
#include "block.h"

namespace edgespec {
namespace {

// One sequence's rows among those that run the block.
struct Span {
  Sequence& sequence;
  LayerCache& cache;
  int first, end;
};

class SelfAttention final : public Block {
 public:
  SelfAttention(const AttentionShape& shape, const BlockSite& site)
      : shape_(shape), layer_(site.layer) {
    Weights& weights = site.weights;
    const int hidden = site.model.hidden, size = shape.head_dim;
    const int queries = shape.heads * size, keys = shape.kv_heads * size;
    weights.declare(site.name("q"), q_, queries, site.model.attention_inputs());
    weights.declare(site.name("k"), k_, keys, site.model.attention_inputs());
    weights.declare(site.name("v"), v_, keys, site.model.attention_inputs());
    weights.declare(site.name("o"), o_, hidden, queries);
    weights.place({&q_, &k_, &v_});
    weights.place({&o_});
    weights.declare(site.name("attention_norm"), norm_, hidden);
    weights.declare_optional(site.name("attention_out_norm"), out_norm_, hidden);
    weights.declare_optional(site.name("q_bias"), q_bias_, queries);
    weights.declare_optional(site.name("k_bias"), k_bias_, keys);
    weights.declare_optional(site.name("v_bias"), v_bias_, keys);
    weights.declare_optional(site.name("o_bias"), o_bias_, hidden);
    weights.declare_optional(site.name("q_norm"), q_norm_, size);
    weights.declare_optional(site.name("k_norm"), k_norm_, size);
  }

  void run(Pass& pass, float* stream) const override {
    project_and_store(pass, stream, true);
    float* mixed = pass.mixed.reserve(pass.rows.size() * q_.rows);
    each_span(pass, [&](const Span& span) { attend(pass, span); });
    pass.add_to_stream(stream, o_, pass.prepare(mixed, o_.columns, nullptr), o_bias_, out_norm_);
  }

  void remember(Pass& pass, const float* stream) const override {
    project_and_store(pass, stream, false);
  }

 private:
  void project_and_store(Pass& pass, const float* stream, bool with_queries) const {
    const Activations input = pass.inputs ? pass.prepare(pass.inputs, q_.columns, nullptr)
                                          : pass.prepare(stream, q_.columns, norm_.data());
    project_qkv(pass, input, with_queries);
    each_span(pass, [&](const Span& span) { store_keys(pass, span); });
  }

  int padded_head() const { return divide_up(shape_.head_dim, kStrip) * kStrip; }
  size_t qkv_width() const { return q_.rows + 2 * k_.rows; }

  template <class Visit> void each_span(Pass& pass, const Visit& visit) const {
    for (int first = 0, end = 0, rows = int(pass.rows.size()); first < rows; first = end) {
      Sequence& sequence = *pass.rows[first].sequence;
      while (end < rows && pass.rows[end].sequence == &sequence) ++end;
      visit(Span{sequence, sequence.cache(layer_), first, end});
    }
  }

  void project_qkv(Pass& pass, const Activations& input, bool with_queries) const;
  void place_head(const Pass& pass, int row, float* head, const Vector& norm) const;
  void store_keys(Pass& pass, const Span& span) const;
  void trace_paths(Pass& pass, const Span& span) const;
  void attend(Pass& pass, const Span& span) const;
  KeyBias key_bias_of(const Pass& pass, int head, int* columns) const;
  void attend_queries(Pass& pass, const Span& span, int head, int first, int count, float* scores) const;

  const AttentionShape& shape_;
  const int layer_;
  Matrix q_, k_, v_, o_;
  Vector norm_, out_norm_, q_bias_, k_bias_, v_bias_, o_bias_, q_norm_, k_norm_;
};

void SelfAttention::project_qkv(Pass& pass, const Activations& input, bool with_queries) const {
  const Matrix* matrices[] = {&q_, &k_, &v_};
  // The values' bias is added after attention, whose weights sum to 1, and so is never rounded.
  const Vector none, *biases[] = {&q_bias_, &k_bias_, &none};
  float* qkv = pass.projected.reserve(pass.rows.size() * qkv_width());
  const int panels = int(q_.panels.size() + 2 * k_.panels.size());
  const int skipped = with_queries ? 0 : int(q_.panels.size());
  pass.each_panel(q_, panels - skipped, [&](int panel, Tile tile) {
    panel += skipped;
    float* target = qkv + tile.first * qkv_width();
    int part = 0;
    for (; panel >= int(matrices[part]->panels.size()); ++part) {
      panel -= int(matrices[part]->panels.size());
      target += matrices[part]->rows;
    }
    const int width = matrices[part]->panel_width(panel);
    alignas(64) PanelOutput out;
    pass.multiply(*matrices[part], panel, input, tile, out);
    add_bias(*biases[part], panel, width, tile.rows, out);
    copy_out(out, tile.rows, width, target + panel * kPanel, qkv_width());
  });
}

// Normalises a query or key, and applies rope at its row's position.
void SelfAttention::place_head(const Pass& pass, int row, float* head, const Vector& norm) const {
  if (!norm.empty()) pass.normalize(head, shape_.head_dim, norm);
  if (shape_.rope < 0) return;
  const int pairs = int(pass.shape.ropes[shape_.rope].frequencies.size());
  const float* cosines = pass.angles.of_row(shape_.rope, pass.rows[row].index);
  pass.kernels.rope(head, cosines, cosines + pairs, pairs);
}

void SelfAttention::store_keys(Pass& pass, const Span& span) const {
  LayerCache& cache = span.cache;
  const int size = shape_.head_dim, end_slot = cache.slots.committed() + cache.slots.pending();
  const int first_slot = end_slot - (span.end - span.first);
  cache.make_writable(span.sequence.pages(), first_slot, end_slot);
  pass.pool.run(shape_.kv_heads, [&](int head, int) {
    alignas(64) float key[kMaxHeadDim], value[kMaxHeadDim];
    for (int row = span.first; row < span.end; ++row) {
      const float* source = pass.projected.data() + row * qkv_width() + q_.rows + head * size;
      std::copy_n(source, size, key);
      std::copy_n(source + k_.rows, size, value);
      place_head(pass, row, key, k_norm_);
      if (cache.rotates_keys()) pass.kernels.hadamard(key, size);
      if (cache.rotates_values()) pass.kernels.hadamard(value, size);
      cache.write(pass.kernels, head, first_slot + row - span.first,
                  span.sequence.position(pass.rows[row].node), key, value);
    }
  });
}

void SelfAttention::trace_paths(Pass& pass, const Span& span) const {
  const Slots& slots = span.cache.slots;
  const Sequence& sequence = span.sequence;
  pass.paths.clear(), pass.views.clear();
  for (int row = span.first; row < span.end; ++row) {
    const int last = pass.rows[row].node, start = int(pass.paths.size());
    const int earliest = shape_.window ? sequence.position(last) + 1 - shape_.window : 0;
    int first = slots.first_from(earliest);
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
    pass.views.push_back({start, depth, first, span.cache.tallies() ? 0 : std::max(recent, 0)});
  }
}

void SelfAttention::attend(Pass& pass, const Span& span) const {
  trace_paths(pass, span);
  const int threads = pass.pool.threads();
  const int slots = span.cache.slots.committed() + span.cache.slots.pending();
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
  const int together = span.cache.tallies() ? parts : 1;  // a head's tally is one sum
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
  const float scale = shape_.scale;
  LayerCache& cache = span.cache;
  alignas(64) float vectors[kMaxQueryValues], factors[kMaxQueryValues];
  Query queries[kMaxQueries];
  int columns[kMaxHeadDim];
  Attention job{};
  job.bias = key_bias_of(pass, head, columns), job.bias.factors = factors;
  for (int i = 0; i < count; ++i) {
    const int row = span.first + (first + i) / group;
    const int column = (head * group + (first + i) % group) * size;
    float* q = vectors + i * padded_head();
    std::fill(q + size, q + padded_head(), 0.0f);
    std::copy_n(pass.projected.data() + row * qkv_width() + column, size, q);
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
    queries[i] = {pass.mixed.data() + size_t(row) * q_.rows + column, view.first_slot,
                  view.recent_page, pass.paths.data() + view.path, view.depth};
  }
  job.head = head, job.head_dim = size, job.softcap = shape_.softcap;
  job.queries = queries, job.vectors = vectors, job.count = count, job.scores = scores;
  cache.describe(job);
  pass.kernels.attend(job);
  for (int i = 0; i < count; ++i) {
    if (cache.rotates_values()) pass.kernels.hadamard(queries[i].out, size);
    for (int d = 0; d < size && !v_bias_.empty(); ++d) queries[i].out[d] += v_bias_[head * size + d];
  }
}

}  // namespace

std::unique_ptr<Block> make_block(const AttentionShape& shape, const BlockSite& site) {
  return std::make_unique<SelfAttention>(shape, site);
}

}  // namespace edgespec
