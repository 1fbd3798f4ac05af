// The integer product on Arm's dot-product instruction, eight channels at a time.
#pragma once

#include "lanes_neon.h"
// This builds on the lanes.
#include "sweep.h"

namespace edgespec {
namespace {

constexpr int kDotRegisters = kSumRegisters;

EDGESPEC_INLINE Words dot_bytes(Words sum, Words a, Words b) {
  return Words(vdotq_s32(int32x4_t(sum), int8x16_t(a), int8x16_t(b)));
}

// Arm multiplies signed bytes. Levels that fill a byte lose their zero here, and the rest in the sum.
template <Packing P> EDGESPEC_INLINE Words signed_levels(const uint8_t* block, int channel, int step) {
  return levels_at<P>(block, channel, step) ^ (kGrid<P>.zero & 128) * kEachByte;
}
template <Packing P> EDGESPEC_INLINE int32_t sum_start(const ActivationBlock& input, int group) {
  return input.starts[start_of(kGrid<P>.zero & 127, group)];
}
EDGESPEC_INLINE Lanes sum_value(int32x4_t sum) {
  return vreinterpretq_f32_s32(sum) - splat(kRounder);
}

EDGESPEC_INLINE int32x4_t dot_sixteen(int32x4_t sum, const int8x16_t* weights, int8x16_t x) {
  sum = vdotq_laneq_s32(sum, weights[0], x, 0);
  sum = vdotq_laneq_s32(sum, weights[1], x, 1);
  sum = vdotq_laneq_s32(sum, weights[2], x, 2);
  return vdotq_laneq_s32(sum, weights[3], x, 3);
}

template <Packing P>
EDGESPEC_INLINE void multiply_block(const uint8_t* block, const Scales& scales,
                                    const ActivationBlock* input, int rows, float* out) {
  constexpr int kGroups = kBlock / kGrid<P>.group;
  EDGESPEC_UNROLL
  for (int channel = 0; channel < kPanel; channel += 2 * kLanes) {
    int8x16_t weights[2][kSteps];  // [four channels]
    Lanes scale[2][kGroups], offset[2];
    EDGESPEC_UNROLL
    for (int part = 0; part < 2; ++part) {
      const int at = channel + part * kLanes;
      for (int g = 0; g < kGroups; ++g) scale[part][g] = load(scales.scale[g] + at);
      if constexpr (kGrid<P>.offsets) offset[part] = load(scales.offset + at);
      EDGESPEC_UNROLL
      for (int step = 0; step < kSteps; ++step)
        weights[part][step] = vreinterpretq_s8_u32(signed_levels<P>(block, at, step));
    }
    for (int row = 0; row < rows; ++row) {
      const ActivationBlock& x = input[row];
      const int8x16_t values[2] = {vld1q_s8(x.values), vld1q_s8(x.values + 16)};
      float* at = out + row * kPanel + channel;
      Lanes totals[2] = {load(at), load(at + kLanes)};
      EDGESPEC_UNROLL
      for (int part = 0; part < 2; ++part) {
        EDGESPEC_UNROLL
        for (int g = 0; g < kGroups; ++g) {
          int32x4_t sum = dot_sixteen(vdupq_n_s32(sum_start<P>(x, g)), weights[part] + 4 * g, values[g]);
          if constexpr (kGroups == 1) sum = dot_sixteen(sum, weights[part] + 4, values[1]);
          totals[part] = fused(sum_value(sum) * scale[part][g], splat(x.scale), totals[part]);
        }
        if constexpr (kGrid<P>.offsets) totals[part] = fused(offset[part], splat(x.sum), totals[part]);
      }
      store(at, totals[0]);
      store(at + kLanes, totals[1]);
    }
  }
}

}  // namespace
}  // namespace edgespec
