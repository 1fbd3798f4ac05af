#include "early_exit.h"

#include <algorithm>
#include <utility>

#include "../cache/sequence.h"
#include "../pass.h"

namespace edgespec {
namespace {

const float* estimate_updates(Pass& pass, const Adapter& adapter, const float* stream) {
  const Activations input = pass.prepare(stream, pass.shape.hidden, adapter.norm.data());
  const Activations low = pass.intermediate(adapter.in.rows);
  pass.each_panel(adapter.in, int(adapter.in.panels.size()), [&](int panel, Tile tile) {
    alignas(64) PanelOutput out;
    pass.multiply(adapter.in, panel, input, tile, out);
    pass.hand_on(out, panel, tile, low, adapter.out);
  });
  const size_t values = pass.rows.size() * pass.shape.hidden;
  float* estimates = pass.estimates.reserve(values);
  std::fill_n(estimates, values, 0.0f);
  pass.add_to_stream(estimates, adapter.out, low, adapter.bias, {});
  return estimates;
}

}  // namespace

void Adapter::declare(Weights& weights, const Shape& shape, size_t sublayer) {
  const std::string prefix = "adapters." + std::to_string(sublayer) + ".";
  if (shape.adapter_rank == 0 || !weights.has(prefix + "in")) return;
  weights.declare(prefix + "in", in, shape.adapter_rank, shape.hidden);
  weights.declare(prefix + "out", out, shape.hidden, shape.adapter_rank);
  weights.place({&in});
  weights.place({&out});
  weights.declare(prefix + "norm", norm, shape.hidden);
  weights.declare(prefix + "bias", bias, shape.hidden);
  weights.declare(prefix + "carry", carry, shape.hidden);
}

void run_with_steps(Pass& pass, const Block& block, const Adapter& adapter, size_t sublayer,
                    float* stream) {
  const auto runs = [&](const Row& row) { return row.step(sublayer) == kRun; };
  if (std::all_of(pass.rows.begin(), pass.rows.end(), runs)) return block.run(pass, stream);

  const size_t hidden = pass.shape.hidden;
  const auto adapts = [&](const Row& row) { return !runs(row) && row.step(sublayer) != kSkip; };
  const bool adapting = std::any_of(pass.rows.begin(), pass.rows.end(), adapts);
  const float* estimates = adapting ? estimate_updates(pass, adapter, stream) : nullptr;

  std::vector<Row> rows = std::exchange(pass.rows, {});
  float* gathered = pass.gathered.reserve(rows.size() * hidden);
  for (const Row& row : rows) {
    if (row.step(sublayer) >= kSkip) continue;
    std::copy_n(stream + row.index * hidden, hidden, gathered + pass.rows.size() * hidden);
    pass.rows.push_back(row);
  }
  if (!pass.rows.empty()) block.run(pass, gathered);
  pass.rows = std::move(rows);

  for (const Row& row : pass.rows) {
    const Step step = row.step(sublayer);
    float* x = stream + row.index * hidden;
    const float* estimate = adapting ? estimates + row.index * hidden : nullptr;
    float* miss = step == kRefresh || step == kCarry ? row.sequence->miss(sublayer, row.node) : nullptr;
    if (step < kSkip) {
      for (size_t i = 0; step == kRefresh && i < hidden; ++i)
        miss[i] = gathered[i] - x[i] - estimate[i];
      std::copy_n(gathered, hidden, x);
      gathered += hidden;
    } else if (step == kCarry) {
      const int parent = row.sequence->pending()[row.node].parent;
      std::copy_n(row.sequence->miss(sublayer, parent), hidden, miss);
      for (size_t i = 0; i < hidden; ++i) x[i] += estimate[i] + adapter.carry[i] * miss[i];
    } else if (step == kAdapt) {
      for (size_t i = 0; i < hidden; ++i) x[i] += estimate[i];
    }
  }
}

}  // namespace edgespec
