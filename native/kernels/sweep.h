// A product's way through one panel. Include a lanes_*.h first.
#pragma once

#include "activations.h"
#include "prefetch.h"
#include "unpack.h"

namespace edgespec {
namespace {

// Sums take levels less their zero, so an offset must make up for that.
template <Packing P> EDGESPEC_INLINE void centred_scales(const uint8_t* unit, int channel, Scales* out) {
  constexpr Grid grid = kGrid<P>;
  unpack_scales<P>(unit, channel, out);
  for (int b = 0; grid.offsets && grid.zero && b < grid.blocks; ++b) {
    float* offset = out[b].offset + channel;
    store(offset, fused(load(out[b].scale[0] + channel), splat(grid.zero), load(offset)));
  }
}

// Calls multiply(block, scales, input, rows, out) for each block of the panel.
template <Packing P, class Multiply>
EDGESPEC_INLINE void each_block(const Product& job, Multiply&& multiply) {
  constexpr Grid grid = kGrid<P>;
  constexpr size_t kShare = unit_bytes(grid) / grid.blocks;
  const int rows = job.rows;
  float* const out = job.out;
  const uint8_t* unit = job.panel;
  const ActivationBlock* input = job.quantized;
  for (int left = job.blocks; left > 0; left -= grid.blocks, unit += unit_bytes(grid)) {
    Scales scales[grid.blocks];
    for (int channel = 0; channel < kPanel; channel += kLanes) centred_scales<P>(unit, channel, scales);
    EDGESPEC_ROLLED
    for (int b = 0; b < grid.blocks; ++b, input += rows) {
      prefetch<kShare>(unit + b * kShare);
      multiply(unit + block_at(grid, b), scales[b], input, rows, out);
    }
  }
}

// The same with a function, which is then inlined.
template <Packing P, auto Multiply> __attribute__((noinline)) void sweep(const Product& job) {
  each_block<P>(job, [](auto&&... block) __attribute__((always_inline)) { Multiply(block...); });
}

}  // namespace
}  // namespace edgespec
