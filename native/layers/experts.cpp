// A mixture of experts. Rows are grouped by expert, so a pass reads each expert that it wakes once.
// A row sums its experts in the order of their numbers, whatever rows come with it.
#include <optional>

#include "dense.h"
#include "routing.h"

namespace edgespec {
namespace {

// Assignments that go through the products together: few enough to stay in the cache.
constexpr int kWaveRows = 2 * kMaxProductRows;

class Experts final : public Block {
 public:
  Experts(const ExpertsShape& shape, const BlockSite& site) : shape_(shape) {
    Weights& weights = site.weights;
    const int hidden = site.model.hidden, count = shape.count, width = shape.each.intermediate;
    weights.declare(site.name("router"), router_, count, hidden);
    weights.place({&router_});
    if (shape.shared.intermediate) shared_.emplace(shape.shared, site);
    weights.declare(site.name("expert_gate"), gate_, count * width, hidden);
    weights.declare(site.name("expert_up"), up_, count * width, hidden);
    weights.declare(site.name("expert_down"), down_, count * hidden, width);
    weights.place({&gate_, &up_}, Weights::kInterleaved | Weights::kSparse);
    weights.place({&down_}, Weights::kSparse);
    weights.declare(site.name("ffn_norm"), norm_, hidden);
    weights.declare_optional(site.name("ffn_out_norm"), out_norm_, hidden);
    weights.declare_optional(site.name("router_norm"), router_norm_, hidden);
    weights.declare_optional(site.name("router_bias"), router_bias_, count);
    weights.declare_optional(site.name("choice_bias"), choice_bias_, count);
    weights.declare_optional(site.name("expert_scales"), scales_, count);
    weights.declare_optional(site.name("expert_norm"), expert_norm_, hidden);
    weights.declare_optional(site.name("expert_out_norm"), expert_out_norm_, hidden);
    weights.declare_optional(site.name("expert_gate_bias"), gate_bias_, gate_.rows);
    weights.declare_optional(site.name("expert_up_bias"), up_bias_, up_.rows);
    weights.declare_optional(site.name("expert_down_bias"), down_bias_, down_.rows);
    weights.declare_optional(site.name("shared_gate"), shared_gate_, hidden);
    weights.declare_optional(site.name("shared_out_norm"), shared_out_norm_, hidden);
  }

  void run(Pass& pass, float* stream) const override {
    const int hidden = pass.shape.hidden;
    const size_t values = pass.rows.size() * hidden;
    float *routed = pass.mixed.reserve(2 * values), *shared = routed + values;
    std::fill_n(routed, 2 * values, 0.0f);
    const Vector* prepared = nullptr;
    Activations input{};
    const auto through = [&](const Vector& own_norm) {
      const Vector* norm = own_norm.empty() ? &norm_ : &own_norm;
      if (norm != prepared) input = pass.prepare(stream, hidden, (prepared = norm)->data());
      return input;
    };
    const std::vector<Assignment> assignments = assign(pass, through(router_norm_));
    if (shared_) add_shared(pass, through(norm_), shared);
    add_routed(pass, through(expert_norm_), assignments, routed);
    pass.each_row(hidden, [&](int row) {
      const size_t at = size_t(row) * hidden;
      float* update = routed + at;
      if (!expert_out_norm_.empty()) pass.normalize(update, hidden, expert_out_norm_);
      for (int i = 0; i < hidden; ++i) update[i] += shared[at + i];
      if (!out_norm_.empty()) pass.normalize(update, hidden, out_norm_);
      for (int i = 0; i < hidden; ++i) stream[at + i] += update[i];
    });
  }

 private:
  // Some rows of one expert. The tile's rows count from the start of their wave.
  struct Group {
    int expert;
    Tile tile;
  };

  std::vector<Assignment> assign(Pass& pass, const Activations& input) const {
    float* logits = pass.project({{&router_, &router_bias_}}, input);
    std::vector<Assignment> assignments(pass.rows.size() * shape_.used);
    pass.each_row(shape_.count, [&](int row) {
      route(shape_, logits + size_t(row) * shape_.count, choice_bias_, row, &assignments[row * shape_.used]);
    });
    if (!scales_.empty())
      for (Assignment& each : assignments) each.weight *= scales_[each.expert];
    std::sort(assignments.begin(), assignments.end());
    return assignments;
  }

  void add_shared(Pass& pass, const Activations& input, float* sums) const {
    shared_->add_to(sums, pass, input, shared_out_norm_);
    if (shared_gate_.empty()) return;
    const size_t hidden = input.columns;
    pass.each_row(input.columns, [&](int row) {
      const float* x = input.values + row * hidden;
      const float weight = sigmoid_of(pass.kernels.dot(x, shared_gate_.data(), input.columns));
      for (size_t i = 0; i < hidden; ++i) sums[row * hidden + i] *= weight;
    });
  }

  void add_routed(Pass& pass, const Activations& input, const std::vector<Assignment>& assignments,
                  float* sums) const {
    std::vector<Group> wave;
    const int count = int(assignments.size());
    for (int first = 0, start = 0; first < count;) {
      int end = first;
      while (end < count && assignments[end].expert == assignments[first].expert) ++end;
      const int rows = (end - first) / divide_up(end - first, kMaxProductRows);
      wave.push_back({assignments[first].expert, {first - start, rows}});
      first += rows;
      if (first < count && first - start < kWaveRows) continue;
      run_wave(pass, input, wave, &assignments[start], first - start, sums);
      wave.clear(), start = first;
    }
  }

  void run_wave(Pass& pass, const Activations& input, const std::vector<Group>& wave,
                const Assignment* assignments, int rows, float* sums) const {
    const int hidden = input.columns, groups = int(wave.size());
    const Activations own = pass.routed.reserve(rows, hidden);
    const auto gather = [&](int group, int) {
      const Tile tile = wave[group].tile;
      for (int i = 0; i < tile.rows; ++i)
        pass.copy_row(input, assignments[tile.first + i].row, own, tile, i, reads_floats());
    };
    if (rows * hidden > 4 * kParallelValues) pass.pool.run(groups, gather);
    else for (int group = 0; group < groups; ++group) gather(group, 0);

    const Activations gated = pass.intermediate(down_.columns, rows);
    const int inner = down_.columns / kPanel, outer = hidden / kPanel;
    pass.pool.run(groups * inner, [&](int task, int) {
      const Tile tile = wave[task / inner].tile;
      const int panel = wave[task / inner].expert * inner + task % inner;
      alignas(64) PanelOutput gate, up;
      pass.multiply(gate_, panel, own, tile, gate);
      pass.multiply(up_, panel, own, tile, up);
      add_bias(gate_bias_, panel, kPanel, tile.rows, gate);
      add_bias(up_bias_, panel, kPanel, tile.rows, up);
      pass.kernels.activate(shape_.each.activation, gate, up, tile.rows * kPanel, gate);
      pass.hand_on(gate, task % inner, tile, gated, down_);
    });

    float* outputs = pass.scores.reserve(size_t(rows) * hidden);
    pass.pool.expect(down_.following, down_.following_bytes);
    pass.pool.run(groups * outer, [&](int task, int) {
      const Tile tile = wave[task / outer].tile;
      const int panel = wave[task / outer].expert * outer + task % outer;
      alignas(64) PanelOutput out;
      pass.multiply(down_, panel, gated, tile, out);
      add_bias(down_bias_, panel, kPanel, tile.rows, out);
      copy_out(out, tile.rows, kPanel, outputs + size_t(tile.first) * hidden + task % outer * kPanel, hidden);
    });
    pass.each_share(rows, hidden, [&](int first, int count) {
      for (int i = 0; i < rows; ++i) {
        const float weight = assignments[i].weight, *output = outputs + size_t(i) * hidden + first;
        float* sum = sums + size_t(assignments[i].row) * hidden + first;
        for (int k = 0; k < count; ++k) sum[k] += weight * output[k];
      }
    });
  }

  bool reads_floats() const { return !gate_.format->grid().bits || !up_.format->grid().bits; }

  const ExpertsShape& shape_;
  std::optional<FeedForward> shared_;
  Matrix router_, gate_, up_, down_;
  Vector norm_, out_norm_, router_norm_, router_bias_, choice_bias_, scales_, expert_norm_;
  Vector expert_out_norm_, gate_bias_, up_bias_, down_bias_, shared_gate_, shared_out_norm_;
};

}  // namespace

std::unique_ptr<Block> make_block(const ExpertsShape& shape, const BlockSite& site) {
  return std::make_unique<Experts>(shape, site);
}

}  // namespace edgespec
