// Rows that skip a sublayer, and the adapters that stand in for it.
#include <algorithm>

#include "decoder.h"

namespace edgespec {

bool Decoder::any_row(size_t sublayer, const Depth& depth, Step wanted) const {
  for (int row = 0; depth.steps && row < pass_rows_; ++row)
    if (step(depth, row, sublayer) == wanted) return true;
  return false;
}

bool Decoder::carries(size_t sublayer, const Depth& depth) const {
  return any_row(sublayer, depth, kRefresh) || any_row(sublayer, depth, kCarry);
}

void Decoder::select_rows(size_t sublayer, const Depth& depth) {
  running_.clear();
  for (int row = 0; row < pass_rows_; ++row)
    if (!skips(depth, row, sublayer)) running_.push_back(row);
}

void Decoder::run_sublayer(size_t sublayer, const Depth& depth) {
  const size_t hidden = shape_.hidden;
  float* stream = stream_.data();
  select_rows(sublayer, depth);
  const bool everyone = int(running_.size()) == pass_rows_, carrying = carries(sublayer, depth);
  const Adapter& adapter = weights_.adapters[sublayer];
  if (carrying || any_row(sublayer, depth, kAdapt)) estimate_updates(adapter);

  rows_ = int(running_.size());
  if (everyone && !carrying) return run_rows(sublayer, stream);
  float* gathered = gathered_.data();
  for (int i = 0; i < rows_; ++i)
    std::copy_n(stream + running_[i] * hidden, hidden, gathered + i * hidden);
  if (rows_) run_rows(sublayer, gathered);

  const size_t first_node = pending_.size() - pass_rows_;
  for (int row = 0; row < pass_rows_; ++row) {
    float* x = stream + row * hidden;
    const float* estimate = estimates_.data() + row * hidden;
    float* miss = carrying ? misses_[sublayer].data() + (first_node + row + 1) * hidden : nullptr;
    const int taken = step(depth, row, sublayer);
    if (taken < kSkip) {
      for (size_t i = 0; taken == kRefresh && i < hidden; ++i)
        miss[i] = gathered[i] - x[i] - estimate[i];
      std::copy_n(gathered, hidden, x);
      gathered += hidden;
    } else if (taken == kCarry) {
      const int parent = pending_[first_node + row].parent;
      std::copy_n(misses_[sublayer].data() + (parent + 1) * hidden, hidden, miss);
      for (size_t i = 0; i < hidden; ++i) x[i] += estimate[i] + adapter.carry[i] * miss[i];
    } else if (taken == kAdapt) {
      for (size_t i = 0; i < hidden; ++i) x[i] += estimate[i];
    }
  }
}

// The last committed token's misses move to the front, and the pending nodes' are dropped.
void Decoder::keep_misses(int node) {
  const size_t hidden = shape_.hidden;
  for (std::vector<float>& misses : misses_) {
    if (misses.size() < (node + 2) * hidden) {
      misses.clear();
      continue;
    }
    if (node >= 0) std::copy_n(misses.data() + (node + 1) * hidden, hidden, misses.data());
    misses.resize(hidden);
  }
}

}  // namespace edgespec
