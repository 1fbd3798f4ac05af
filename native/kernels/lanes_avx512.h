// The operations of lanes_scalar.h on 512-bit registers.
#pragma once

#include "layout.h"
#include "x86.h"

namespace edgespec {
namespace {

using Lanes = __m512;
constexpr int kLanes = 16;
constexpr int kSumRegisters = 24;
constexpr int kByteZero = 128;

EDGESPEC_INLINE Lanes splat(float x) { return _mm512_set1_ps(x); }
EDGESPEC_INLINE Lanes load(const float* p) { return _mm512_loadu_ps(p); }
EDGESPEC_INLINE void store(float* p, Lanes x) { _mm512_storeu_ps(p, x); }
EDGESPEC_INLINE Lanes fused(Lanes a, Lanes b, Lanes c) { return _mm512_fmadd_ps(a, b, c); }
EDGESPEC_INLINE Lanes maximum(Lanes a, Lanes b) { return _mm512_max_ps(a, b); }
EDGESPEC_INLINE Lanes minimum(Lanes a, Lanes b) { return _mm512_min_ps(a, b); }
EDGESPEC_INLINE Lanes where_greater(Lanes a, Lanes b, Lanes x) {
  return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(a, b, _CMP_GT_OQ), x);
}
EDGESPEC_INLINE Lanes shift_to_exponent(Lanes x) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(x), 23));
}
template <int Distance> EDGESPEC_INLINE Lanes swapped(Lanes x) {
  const __m512i lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  return _mm512_permutexvar_ps(_mm512_xor_si512(lanes, _mm512_set1_epi32(Distance)), x);
}
EDGESPEC_INLINE float first_lane(Lanes x) { return x[0]; }

EDGESPEC_INLINE Lanes load_half(const uint8_t* p) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(p)));
}
EDGESPEC_INLINE void store_half(uint16_t* p, Lanes x) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p), _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
EDGESPEC_INLINE void store_int8(int8_t* p, Lanes x) {
  const __m128i bytes = _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(x));
  std::memcpy(p, &bytes, 16);
}

using Words = uint32_t __attribute__((vector_size(64)));
using SignedWords = int32_t __attribute__((vector_size(64)));

EDGESPEC_INLINE Words load_words(const uint8_t* p) { return Words(_mm512_loadu_si512(p)); }
EDGESPEC_INLINE Words load_shorts(const uint8_t* p) {
  return Words(_mm512_cvtepu16_epi32(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(p))));
}
EDGESPEC_INLINE Words high_nibbles(Words x) { return x >> 4 & 0x0f0f0f0fu; }
EDGESPEC_INLINE Lanes to_lanes(Words x) { return __builtin_convertvector(SignedWords(x), Lanes); }
EDGESPEC_INLINE Lanes as_lanes(Words x) { return Lanes(x); }
EDGESPEC_INLINE Words look_up(const uint8_t* table, Words x) {
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read_as<__m128i>(table)), __m512i(x)));
}
EDGESPEC_INLINE Words splat_word(const void* p) { return Words(_mm512_set1_epi32(read_as<int32_t>(p))); }
EDGESPEC_INLINE void keep_in_register([[maybe_unused]] Words& x) {
#ifndef EDGESPEC_EMULATE_X86
  __asm__ volatile("" : "+v"(x));
#endif
}

}  // namespace
}  // namespace edgespec
