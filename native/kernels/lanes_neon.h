// The operations of lanes_scalar.h on Arm's 128-bit registers.
#pragma once

#include <arm_neon.h>

#include "layout.h"

namespace edgespec {
namespace {

using Lanes = float32x4_t;
constexpr int kLanes = 4;
constexpr int kSumRegisters = 24;
constexpr int kByteZero = 0;

EDGESPEC_INLINE Lanes splat(float x) { return vdupq_n_f32(x); }
EDGESPEC_INLINE Lanes load(const float* p) { return vld1q_f32(p); }
EDGESPEC_INLINE void store(float* p, Lanes x) { vst1q_f32(p, x); }
EDGESPEC_INLINE Lanes fused(Lanes a, Lanes b, Lanes c) { return vfmaq_f32(c, a, b); }
// Arm's own maximum and minimum treat NaN and signed zeros differently from the other sets.
EDGESPEC_INLINE Lanes maximum(Lanes a, Lanes b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
EDGESPEC_INLINE Lanes minimum(Lanes a, Lanes b) { return vbslq_f32(vcltq_f32(a, b), a, b); }
EDGESPEC_INLINE Lanes where_greater(Lanes a, Lanes b, Lanes x) {
  return vreinterpretq_f32_u32(vandq_u32(vcgtq_f32(a, b), vreinterpretq_u32_f32(x)));
}
EDGESPEC_INLINE Lanes shift_to_exponent(Lanes x) {
  return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(x), 23));
}
template <int Distance> EDGESPEC_INLINE Lanes swapped(Lanes x) {
  if constexpr (Distance == 1) return vrev64q_f32(x);
  else return vextq_f32(x, x, 2);
}
EDGESPEC_INLINE float first_lane(Lanes x) { return vgetq_lane_f32(x, 0); }

EDGESPEC_INLINE Lanes load_half(const uint8_t* p) {
  return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(p)));
}
EDGESPEC_INLINE void store_half(uint16_t* p, Lanes x) {
  vst1_u16(p, vreinterpret_u16_f16(vcvt_f16_f32(x)));
}
EDGESPEC_INLINE void store_int8(int8_t* p, Lanes x) {
  const int16x4_t words = vmovn_s32(vcvtq_s32_f32(x));
  const int8x8_t bytes = vmovn_s16(vcombine_s16(words, words));
  std::memcpy(p, &bytes, 4);
}

using Words = uint32x4_t;
using SignedWords = int32x4_t;

EDGESPEC_INLINE Words load_words(const uint8_t* p) { return vreinterpretq_u32_u8(vld1q_u8(p)); }
EDGESPEC_INLINE Words load_shorts(const uint8_t* p) {
  return vmovl_u16(vreinterpret_u16_u8(vld1_u8(p)));
}
EDGESPEC_INLINE Words high_nibbles(Words x) {
  return vreinterpretq_u32_u8(vshrq_n_u8(vreinterpretq_u8_u32(x), 4));
}
EDGESPEC_INLINE Lanes to_lanes(Words x) { return vcvtq_f32_s32(vreinterpretq_s32_u32(x)); }
EDGESPEC_INLINE Lanes as_lanes(Words x) { return vreinterpretq_f32_u32(x); }
EDGESPEC_INLINE Words look_up(const uint8_t* table, Words x) {
  return vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table), vreinterpretq_u8_u32(x)));
}
EDGESPEC_INLINE Words splat_word(const void* p) { return vdupq_n_u32(read_as<uint32_t>(p)); }
EDGESPEC_INLINE void keep_in_register(Words& x) { __asm__ volatile("" : "+w"(x)); }

}  // namespace
}  // namespace edgespec
