#include "forward.h"

#include <set>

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
  pass_.inputs = segments[0].inputs;
  try {
    float* stream = stream_.reserve(rows * model_->shape.hidden);
    pass_.rows.clear(), pass_.angles.clear_rows();
    for (size_t i = 0; i < segments.size(); ++i) enter(segments[i], nodes[i], stream);
    run_layers(segments, stream);
    project_logits(segments, stream);
  } catch (...) {
    for (const Segment& segment : segments) segment.sequence->drop_pending();
    throw;
  }
}

void Batch::fuse(const float* states, size_t rows, float* stream) {
  const Matrix& matrix = model_->fuse;
  require(model_->shape.fused, "the model is no draft head");
  require(rows >= 1 && rows <= kMaxRows, "a pass takes from 1 to 4096 tokens");
  pass_.rows.resize(rows);  // only their number matters
  std::fill_n(stream, rows * matrix.rows, 0.0f);
  pass_.add_to_stream(stream, matrix, pass_.prepare(states, matrix.columns, nullptr), {}, {});
}

std::vector<Sequence::Node> Batch::checked_nodes(const Segment& segment) const {
  const Sequence& sequence = *segment.sequence;
  const size_t rows = segment.tokens.size(), sublayers = model_->sublayers.size();
  const int first = int(sequence.pending().size());
  require(&sequence.model() == model_.get(), "a sequence belongs to another model");
  require(segment.parents.size() == rows, "each token needs a parent");
  require(segment.outputs >= 0 && size_t(segment.outputs) <= rows, "more outputs than tokens");
  require(first + rows <= kMaxPending, "the pending tree is too large");
  require(model_->shape.fused ? segment.inputs && !segment.steps : !segment.inputs,
          "inputs are for a draft head, which needs them and takes no steps");
  model_->check_tokens(segment.tokens);
  for (int layer : segment.taps)
    require(layer >= 0 && size_t(layer) < sublayers / 2, "a tap names no layer");
  std::vector<Sequence::Node> nodes;
  for (size_t row = 0; row < rows; ++row) {
    const int parent = segment.parents[row];
    require(parent >= -1 && parent < first + int(row), "a parent must come before its child");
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
  sequence.add_pending(nodes);
  for (size_t i = 0; i < nodes.size(); ++i) {
    const Row row{&sequence, first + int(i), int(pass_.rows.size()),
                  segment.steps ? segment.steps + i * sublayers : nullptr};
    pass_.rows.push_back(row);
    pass_.angles.add_row(sequence.position(row.node));
    for (size_t layer = 0; layer < sublayers / 2; ++layer)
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

void Batch::run_layers(const std::vector<Segment>& segments, float* stream) {
  const size_t hidden = model_->shape.hidden, last = model_->shape.layers.size() - 1;
  const bool only_caching = std::all_of(segments.begin(), segments.end(), [&](const Segment& s) {
    return !s.outputs && !s.steps && !s.stream && s.taps.empty() && !s.sequence->cache(last).tallies();
  });
  for (size_t layer = 0; layer <= last; ++layer) {
    if (only_caching && layer == last)  // the rest only feeds the logits
      return model_->sublayers[2 * layer]->remember(pass_, stream);
    for (size_t sublayer : {2 * layer, 2 * layer + 1})
      run_with_steps(pass_, *model_->sublayers[sublayer], model_->adapters[sublayer], sublayer, stream);
    const float* x = stream;
    for (const Segment& segment : segments) {
      const size_t values = segment.tokens.size() * hidden;
      for (size_t tap = 0; tap < segment.taps.size(); ++tap)
        if (size_t(segment.taps[tap]) == layer) std::copy_n(x, values, segment.tapped + tap * values);
      if (segment.stream && layer == last) std::copy_n(x, values, segment.stream);
      x += values;
    }
  }
}

// The model's head serves all sequences at once, and then each gets the rows that it has added.
void Batch::project_logits(const std::vector<Segment>& segments, const float* stream) {
  const size_t hidden = model_->shape.hidden;
  float* gathered = pass_.gathered.reserve(pass_.rows.size() * hidden);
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
