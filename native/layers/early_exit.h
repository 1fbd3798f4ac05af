// Rows that skip a sublayer, and the adapters that stand in for it.
#pragma once

#include "block.h"

namespace edgespec {

// What a row does at a sublayer. It mirrors Step in edgespec/backends/contract.py.
enum Step : uint8_t {
  kRun,
  kRefresh,  // runs it, and notes what the adapter would have missed
  kSkip,
  kAdapt,    // adds the adapter's estimate instead
  kCarry,    // adds that, and a share of the last miss
};

// Estimates a sublayer's update as out(in(norm(x))) + bias.
struct Adapter {
  Matrix in, out;
  Vector norm, bias, carry;

  bool present() const { return in.format; }
  void declare(Weights& weights, const Shape& shape, size_t sublayer);
};

// Runs the block on those of the pass's rows whose step says so.
void run_with_steps(Pass& pass, const Block& block, const Adapter& adapter, size_t sublayer,
                    float* stream);

}  // namespace edgespec
