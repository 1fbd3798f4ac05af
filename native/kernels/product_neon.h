// The integer product on Arm's dot-product instruction, eight channels at a time.
#pragma once

#include "lanes_neon.h"

namespace edgespec {
namespace {

template <int Bits> EDGESPEC_INLINE int32_t sum_start(const ActivationBlock& input) {
  return Bits == 4 ? input.start : kSumOrigin;
}
EDGESPEC_INLINE Lanes sum_value(int32x4_t sum) {
  return vreinterpretq_f32_s32(sum) - splat(kRounder);
}

// Four channels' share of one line.
template <int Bits> EDGESPEC_INLINE uint8x16_t load_line(const uint8_t* block, int channel, int i) {
  return vld1q_u8(block + kScaleBytes + (channel / 16 * Bits + i) * kLine + channel % 16 * 4);
}
EDGESPEC_INLINE int8x16_t low_nibbles(uint8x16_t x) {
  return vreinterpretq_s8_u8(vandq_u8(x, vdupq_n_u8(15)));
}
EDGESPEC_INLINE int8x16_t high_nibbles(uint8x16_t x) {
  return vreinterpretq_s8_u8(vshrq_n_u8(x, 4));
}
EDGESPEC_INLINE int8x16_t signed_bytes(uint8x16_t x) {
  return vreinterpretq_s8_u8(veorq_u8(x, vdupq_n_u8(128)));
}

EDGESPEC_INLINE int32x4_t dot_sixteen(int32x4_t sum, const int8x16_t* weights, int8x16_t x) {
  sum = vdotq_laneq_s32(sum, weights[0], x, 0);
  sum = vdotq_laneq_s32(sum, weights[1], x, 1);
  sum = vdotq_laneq_s32(sum, weights[2], x, 2);
  return vdotq_laneq_s32(sum, weights[3], x, 3);
}

template <int Bits>
EDGESPEC_INLINE void multiply_block(const uint8_t* block, const ActivationBlock* input, int rows,
                                    float* out) {
  EDGESPEC_UNROLL
  for (int channel = 0; channel < kPanel; channel += 2 * kLanes) {
    int8x16_t weights[2][8];  // [four channels][four inputs]
    Lanes scales[2];
    EDGESPEC_UNROLL
    for (int part = 0; part < 2; ++part) {
      scales[part] = load_half(block + 2 * (channel + part * kLanes));
      EDGESPEC_UNROLL
      for (int i = 0; i < Bits; ++i) {
        const uint8x16_t line = load_line<Bits>(block, channel + part * kLanes, i);
        if constexpr (Bits == 8) {
          weights[part][i] = signed_bytes(line);
        } else {
          weights[part][2 * i] = low_nibbles(line);
          weights[part][2 * i + 1] = high_nibbles(line);
        }
      }
    }
    for (int row = 0; row < rows; ++row) {
      const int8x16_t first = vld1q_s8(input[row].values), second = vld1q_s8(input[row].values + 16);
      const int32x4_t start = vdupq_n_s32(sum_start<Bits>(input[row]));
      const Lanes scale = splat(input[row].scale);
      float* total = out + row * kPanel + channel;
      Lanes totals[2];
      EDGESPEC_UNROLL
      for (int part = 0; part < 2; ++part) {
        const int32x4_t sum =
            dot_sixteen(dot_sixteen(start, weights[part], first), weights[part] + 4, second);
        totals[part] = fused(sum_value(sum) * scales[part], scale, load(total + part * kLanes));
      }
      store(total, totals[0]);
      store(total + kLanes, totals[1]);
    }
  }
}

}  // namespace
}  // namespace edgespec
