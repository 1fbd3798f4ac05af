// Rounds a product's input to int8. Include a lanes_*.h first.
#pragma once

#include <initializer_list>

#include "elementwise.h"
#include "packing.h"

namespace edgespec {
namespace {

// Levels are unsigned, so a sum starts from a value that undoes their zero.
// This gives its place in ActivationBlock::starts.
EDGESPEC_INLINE constexpr int start_of(int zero, int group) {
  return zero == 0 ? 0 : zero == 8 ? 1 : zero == 16 ? 2 : zero == 128 ? 3 : 4 + group;
}

// For sets that sum in 32 bits, from kSumOrigin. `sums` are the lanes' of each half of the block.
struct WideStarts {
  EDGESPEC_INLINE void set(ActivationBlock& block, const Lanes* sums) {
    const int halves[2] = {int(lane_sum(sums[0])), int(lane_sum(sums[1]))};
    for (int zero : {0, 8, 16, 128})
      block.starts[start_of(zero, 0)] = kSumOrigin - zero * (halves[0] + halves[1]);
    for (int half : {0, 1}) block.starts[start_of(32, half)] = kSumOrigin - 32 * halves[half];
  }
};

template <class Starts> void quantize(const float* x, int blocks, ActivationBlock* out, size_t stride) {
  for (int b = 0; b < blocks; ++b, x += kBlock, out += stride) {
    const float largest = greatest(largest_magnitude(x, kBlock), 1e-20f);
    const Lanes factor = splat(127.0f / largest);
    Lanes sums[2] = {};
    EDGESPEC_UNROLL
    for (int i = 0; i < kBlock; i += kLanes) {
      const Lanes whole = to_int8_grid(load(x + i) * factor);
      store_int8(out->values + i, whole);
      sums[i / 16] = sums[i / 16] + whole;
    }
    out->scale = largest * (1.0f / 127);
    out->sum = lane_sum(sums[0] + sums[1]) * out->scale;
    Starts::set(*out, sums);
  }
}

}  // namespace
}  // namespace edgespec
