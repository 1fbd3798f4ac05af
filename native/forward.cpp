#include "forward.h"

#include <set>
#include <utility>

#include "kernels/layout.h"

namespace edgespec {

Batch::Batch(std::shared_ptr<const Model> model, std::shared_ptr<Pool> pool, const Kernels& kernels)
    : model_(std::move(model)), pool_(std::move(pool)), pass_(*pool_, kernels, model_->shape) {}

void Batch::forward(const std::vector<Segment>& segments) {
  std::vector<std::vector<Sequence::Node>> nodes;
  std::set<const Sequence*> seen;
  size_t rows = 0;
  for (const Segment& segment : segments) {
    require(seen.insert(segment.sequence).second, "a sequence is in the batch twice");
    nodes.push_back(checked_nodes(segment));
    rows += segment.tokens.size();
  }
  require(rows >= 1 && rows <= kMaxRows, "a pass takes from 1 to 4096 tokens");
  require(!model_->shape.fused || segments.size() == 1, "a draft head takes one sequence a pass");
  pass_.inputs = model_->shape.wide_attention ? segments[0].inputs : nullptr;
  try {
    float* stream = stream_.reserve(rows * model_->shape.hidden);
    pass_.layer_inputs.reserve(rows * model_->shape.input_width());
    pass_.rows.clear(), pass_.angles.clear_rows();
    for (size_t i = 0; i < segments.size(); ++i) enter(segments[i], nodes[i], stream);
    run_layers(segments, stream);
    project_logits(segments, stream);
  } catch (...) {
    for (const Segment& segment : segments) segment.sequence->drop_pending();
    throw;
  }
}

void Batch::adopt(const Segment& segment, const float* entries, size_t count) {
  const std::vector<Sequence::Node> nodes = checked_nodes(segment);
  require(!nodes.empty() && nodes.size() <= kMaxRows, "a pass takes from 1 to 4096 tokens");
  require(!segment.steps && !segment.lender && !segment.sequence->tallies(), "this cache needs a real pass");
  size_t width = 0;
  for (const LayerShape& layer : model_->shape.layers) {
    require(layer.attention(), "only attention's cache can be adopted");
    if (layer.remembers()) width += size_t(2) * layer.attention()->kv_heads * layer.attention()->head_dim;
  }
  require(count == nodes.size() * width, "an array has the wrong shape");
  try {
    pass_.layer_inputs.reserve(nodes.size() * model_->shape.input_width());
    pass_.rows.clear(), pass_.angles.clear_rows();
    enter(segment, nodes, stream_.reserve(nodes.size() * model_->shape.hidden));
    for (const auto& block : model_->sublayers) entries = block->adopt(pass_, entries);
  } catch (...) {
    segment.sequence->drop_pending();
    throw;
  }
}

const Matrix& Batch::fusing(bool inverse) const {
  const Matrix& matrix = inverse ? model_->unfuse : model_->fuse;
  require(matrix.format, "the model is no such draft head");
  return matrix;
}

void Batch::multiply(const Matrix& matrix, const float* x, size_t rows, float* out) {
  require(rows >= 1 && rows <= kMaxRows, "a pass takes from 1 to 4096 tokens");
  pass_.rows.resize(rows);  // only their number matters
  std::copy_n(pass_.project({{&matrix}}, pass_.prepare(x, matrix.columns, nullptr)), rows * matrix.rows, out);
}

std::vector<Sequence::Node> Batch::checked_nodes(const Segment& segment) const {
  const Sequence& sequence = *segment.sequence;
  const size_t rows = segment.tokens.size(), sublayers = model_->sublayers.size();
  const int first = int(sequence.pending().size());
  require(&sequence.model() == model_.get(), "a sequence belongs to another model");
  require(segment.parents.size() == rows, "each token needs a parent");
  require(segment.outputs >= 0 && size_t(segment.outputs) <= rows, "more outputs than tokens");
  require(first + rows <= kMaxPending, "the pending tree is too large");
  const Shape& shape = model_->shape;
  require(!segment.inputs == !shape.input_width(), "the inputs are missing, or have no use");
  require(!segment.steps || shape.can_skip(), "this model cannot skip layers");
  require(segment.stream || model_->embedding.format, "a model with no embedding needs a stream");
  require(!segment.lender != shape.borrows_cache, "the target's sequence is missing, or has no use");
  if (const Sequence* lender = segment.lender)
    require(&lender->model() == model_->target.get() && lender->is_whole() && !lender->tallies() &&
                lender->length() > 0,
            "the target's sequence has no cache to lend");
  require(segment.settled == 0 || (segment.settled > 0 && size_t(segment.settled) <= rows && first == 0),
          "only a tree's first tokens can be settled");
  const int settled = sequence.settled() + segment.settled;
  model_->check_tokens(segment.tokens);
  for (int layer : segment.taps)
    require(layer >= 0 && size_t(layer) <= sublayers / 2, "a tap names no layer");
  std::vector<Sequence::Node> nodes;
  for (size_t row = 0; row < rows; ++row) {
    const int parent = segment.parents[row];
    require(parent >= -1 && parent < first + int(row), "a parent must come before its child");
    require(parent + 1 >= std::min(first + int(row), settled), "the tree branches above a settled token");
    bool whole = true;
    for (size_t i = 0; segment.steps && i < sublayers; ++i) {
      const int step = segment.steps[row * sublayers + i];
      require(step == kRun || step == kSkip || (step <= kCarry && model_->adapters[i].present()),
              "a step is unknown, or lacks its adapter");
      whole = whole && step < kSkip;
    }
    const int above = parent < 0       ? 0
                      : parent < first ? sequence.pending()[parent].depth
                                       : nodes[parent - first].depth;
    nodes.push_back({parent, above + 1, whole});
    require(sequence.length() + above < model_->shape.context, "a path overruns the context");
  }
  return nodes;
}

// Adds the segment's rows to the pass, and their embeddings to the stream.
void Batch::enter(const Segment& segment, const std::vector<Sequence::Node>& nodes, float* stream) {
  const size_t hidden = model_->shape.hidden, sublayers = model_->sublayers.size();
  Sequence& sequence = *segment.sequence;
  const int first = int(sequence.pending().size());
  Sequence* const lender = segment.lender;
  if (!lender) sequence.add_pending(nodes, segment.settled);
  if (const size_t width = model_->shape.input_width(); model_->shape.layer_embedding)
    std::copy_n(segment.inputs, nodes.size() * width, pass_.layer_inputs.data() + pass_.rows.size() * width);
  for (size_t i = 0; i < nodes.size(); ++i) {
    const int node = first + int(i), index = int(pass_.rows.size());
    const Row row = lender ? Row{lender, -1, lender->length(), index, nullptr}
                           : Row{&sequence, node, sequence.position(node), index,
                                 segment.steps ? segment.steps + i * sublayers : nullptr};
    pass_.rows.push_back(row);
    pass_.angles.add_row(row.position);
    for (size_t layer = 0; layer < sublayers / 2; ++layer)
      if (const LayerShape& shape = model_->shape.layers[layer]; shape.attention() && shape.remembers())
        sequence.cache(layer).slots.add(row.step(2 * layer) < kSkip);
    float* x = stream + row.index * hidden;
    if (segment.stream) {
      std::copy_n(segment.stream + i * hidden, hidden, x);
    } else {
      model_->embedding.read_row(segment.tokens[i], x);
      for (size_t k = 0; k < hidden; ++k) x[k] *= model_->shape.embedding_scale;
    }
  }
}

// Above the last layer that keeps anything of a token, its row only feeds its own logits.
void Batch::run_layers(const std::vector<Segment>& segments, float* stream) {
  const std::vector<LayerShape>& layers = model_->shape.layers;
  size_t remembering = layers.size();
  while (remembering > 0 && !layers[remembering - 1].remembers()) --remembering;
  bool wants_all = false, wants_outputs = false;
  for (const Segment& s : segments) {
    wants_all |= s.steps || s.stream || s.sequence->tallies();
    for (size_t tap : s.taps) wants_all |= tap < layers.size() || remembering == layers.size();
    wants_outputs |= s.outputs > 0;
  }
  if (model_->shape.layer_embedding) model_->layer_inputs.run(pass_, stream);
  const size_t shared_by_all = wants_all ? layers.size() : remembering;
  for (size_t layer = 0; layer < shared_by_all; ++layer) {
    if (!wants_all && !wants_outputs && layer + 1 == remembering) {
      model_->sublayers[2 * layer]->remember(pass_, stream);
      break;
    }
    run_layer(layer, stream);
    hand_out(segments, layer, stream);
  }
  if (shared_by_all < layers.size()) run_for_outputs(segments, shared_by_all, stream);
  hand_out(segments, layers.size(), stream);
}

void Batch::run_layer(size_t layer, float* stream) {
  for (size_t sublayer : {2 * layer, 2 * layer + 1})
    run_with_steps(pass_, *model_->sublayers[sublayer], model_->adapters[sublayer], sublayer, stream);
  model_->layer_ends[layer]->run(pass_, stream);
}

// The other rows of the stream become zeros.
void Batch::run_for_outputs(const std::vector<Segment>& segments, size_t first_layer, float* stream) {
  const size_t hidden = model_->shape.hidden;
  const std::vector<Row> all = std::exchange(pass_.rows, {});
  auto end = all.begin();
  for (const Segment& segment : segments) {
    end += segment.tokens.size();
    pass_.rows.insert(pass_.rows.end(), end - segment.outputs, end);
  }
  const size_t count = pass_.rows.size();
  float* own = output_stream_.reserve(count * hidden);
  for (size_t i = 0; i < count; ++i) std::copy_n(stream + pass_.rows[i].index * hidden, hidden, own + i * hidden);
  for (size_t layer = first_layer; count && layer < model_->shape.layers.size(); ++layer) run_layer(layer, own);
  std::fill_n(stream, all.size() * hidden, 0.0f);
  for (size_t i = 0; i < count; ++i) std::copy_n(own + i * hidden, hidden, stream + pass_.rows[i].index * hidden);
}

void Batch::hand_out(const std::vector<Segment>& segments, size_t layer, const float* stream) {
  const size_t hidden = model_->shape.hidden;
  const bool is_final = layer == model_->shape.layers.size();
  for (const Segment& segment : segments) {
    const size_t values = segment.tokens.size() * hidden;
    for (size_t tap = 0; tap < segment.taps.size(); ++tap) {
      if (size_t(segment.taps[tap]) != layer) continue;
      float* tapped = segment.tapped + tap * values;
      std::copy_n(stream, values, tapped);
      for (size_t at = 0; is_final && at < values; at += hidden)
        pass_.normalize(tapped + at, int(hidden), model_->norm);
    }
    if (segment.stream && is_final) std::copy_n(stream, values, segment.stream);
    stream += values;
  }
}

// The model's head serves all sequences at once, and then each gets the rows that it has added.
void Batch::project_logits(const std::vector<Segment>& segments, const float* stream) {
  const size_t hidden = model_->shape.hidden;
  size_t outputs = 0;
  for (const Segment& segment : segments) outputs += segment.outputs;
  float* gathered = pass_.gathered.reserve(outputs * hidden);
  std::vector<float*> logits;
  for (const Segment& segment : segments) {
    stream += segment.tokens.size() * hidden;
    const size_t values = segment.outputs * hidden;
    std::copy_n(stream - values, values, gathered + logits.size() * hidden);
    for (size_t row = 0; row < size_t(segment.outputs); ++row)
      logits.push_back(segment.logits + row * segment.sequence->head_rows());
  }
  project(model_->head(), gathered, logits.data(), int(logits.size()), 0);
  size_t first = 0;
  for (const Segment& segment : segments) {
    if (model_->trimmed())
      project(segment.sequence->added_head(), gathered + first * hidden, logits.data() + first,
              segment.outputs, model_->head().rows);
    first += segment.outputs;
  }
}

void Batch::project(const Matrix& head, const float* x, float* const* logits, int rows, int column) {
  if (rows == 0 || head.rows == 0) return;
  pass_.rows.resize(rows);  // from here on, only their number matters
  const Activations input = pass_.prepare(x, head.columns, model_->norm.data());
  const float cap = model_->shape.logit_softcap;
  pass_.each_panel(head, divide_up(head.rows, kPanel), [&](int panel, Tile tile) {
    alignas(64) PanelOutput out;
    pass_.multiply(head, panel, input, tile, out);
    if (cap > 0) pass_.kernels.softcap(out, tile.rows * kPanel, cap);
    for (int row = 0; row < tile.rows; ++row)
      copy_out(out + row * kPanel, 1, head.panel_width(panel),
               logits[tile.first + row] + column + panel * kPanel, 0);
  });
}

}  // namespace edgespec
