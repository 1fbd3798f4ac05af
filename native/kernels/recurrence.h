// The short convolution and the gated delta rule. Include a lanes_*.h first.
//
// A head's state is a matrix from keys to values. Its columns do not mix, so it lies in strips of
// kPanel columns, and one strip stays in the L1 cache while all the rows of a pass go through it.
#pragma once

#include "elementwise.h"

namespace edgespec {
namespace {

constexpr int kStateRegisters = kPanel / kLanes;

void convolve(const float* const* inputs, int taps, const float* weights, size_t stride, int first,
              int count, float* __restrict out) {
  for (int i = 0; i < count; ++i) out[i] = 0;
  for (int tap = 0; tap < taps; ++tap) {
    if (!inputs[tap]) continue;
    const float *x = inputs[tap] + first, *w = weights + tap * stride + first;
    for (int i = 0; i < count; ++i) out[i] += x[i] * w[i];
  }
}

// The token's output follows from the state before it, so a leaf of a tree writes no state.
void read_state(const float* strip, const DeltaToken& token, const float* query, float agreement,
                float strength, float* out) {
  Lanes by_key[kStateRegisters] = {}, by_query[kStateRegisters] = {};
  for (int k = 0; k < token.key_dim; ++k, strip += kPanel) {
    const Lanes key = splat(token.key[k]), q = splat(query[k]);
    EDGESPEC_UNROLL
    for (int i = 0; i < kStateRegisters; ++i) {
      const Lanes state = load(strip + i * kLanes);
      by_key[i] = fused(state, key, by_key[i]);
      by_query[i] = fused(state, q, by_query[i]);
    }
  }
  const Lanes decay = splat(token.decay);
  EDGESPEC_UNROLL
  for (int i = 0; i < kStateRegisters; ++i) {
    const Lanes delta = (load(token.delta + i * kLanes) - by_key[i] * decay) * splat(strength);
    store(token.delta + i * kLanes, delta);
    store(out + i * kLanes, fused(delta, splat(agreement), by_query[i] * decay));
  }
}

void advance_state(const float* from, const DeltaToken& token, float* to) {
  const Lanes decay = splat(token.decay);
  const float* const keys = token.key;
  Lanes deltas[kStateRegisters];
  EDGESPEC_UNROLL
  for (int i = 0; i < kStateRegisters; ++i) deltas[i] = load(token.delta + i * kLanes);
  for (int k = 0, end = token.key_dim; k < end; ++k, from += kPanel, to += kPanel) {
    const Lanes key = splat(keys[k]);
    // A state comes from memory once a pass, and a core's own prefetcher stops at a page's end.
    for (int line = 0; line < kPanel; line += kLine / sizeof(float))
      fetch<3>(reinterpret_cast<uintptr_t>(from + line) + kMemoryPage);
    EDGESPEC_UNROLL
    for (int i = 0; i < kStateRegisters; ++i)
      store(to + i * kLanes, fused(load(from + i * kLanes), decay, key * deltas[i]));
  }
}

}  // namespace
}  // namespace edgespec
