// The operations of lanes_scalar.h on 256-bit registers.
#pragma once

#include "layout.h"
#include "x86.h"

namespace edgespec {
namespace {

using Lanes = __m256;
constexpr int kLanes = 8;
constexpr int kSumRegisters = 12;
constexpr int kByteZero = 128;

EDGESPEC_INLINE Lanes splat(float x) { return _mm256_set1_ps(x); }
EDGESPEC_INLINE Lanes load(const float* p) { return _mm256_loadu_ps(p); }
EDGESPEC_INLINE void store(float* p, Lanes x) { _mm256_storeu_ps(p, x); }
EDGESPEC_INLINE Lanes fused(Lanes a, Lanes b, Lanes c) { return _mm256_fmadd_ps(a, b, c); }
EDGESPEC_INLINE Lanes maximum(Lanes a, Lanes b) { return _mm256_max_ps(a, b); }
EDGESPEC_INLINE Lanes minimum(Lanes a, Lanes b) { return _mm256_min_ps(a, b); }
EDGESPEC_INLINE Lanes where_greater(Lanes a, Lanes b, Lanes x) {
  return _mm256_and_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ), x);
}
EDGESPEC_INLINE Lanes shift_to_exponent(Lanes x) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(x), 23));
}
template <int Distance> EDGESPEC_INLINE Lanes swapped(Lanes x) {
  if constexpr (Distance == 1) return _mm256_permute_ps(x, 0xb1);
  else if constexpr (Distance == 2) return _mm256_permute_ps(x, 0x4e);
  else return _mm256_permute2f128_ps(x, x, 1);
}
EDGESPEC_INLINE float first_lane(Lanes x) { return x[0]; }

EDGESPEC_INLINE Lanes load_half(const uint8_t* p) { return _mm256_cvtph_ps(read_as<__m128i>(p)); }
EDGESPEC_INLINE void store_half(uint16_t* p, Lanes x) {
  const __m128i halves = _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
  std::memcpy(p, &halves, 16);
}
EDGESPEC_INLINE void store_int8(int8_t* p, Lanes x) {
  const __m256i whole = _mm256_cvtps_epi32(x);
  const __m128i words =
      _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
  const __m128i bytes = _mm_packs_epi16(words, words);
  std::memcpy(p, &bytes, 8);
}

using Words = uint32_t __attribute__((vector_size(32)));
using SignedWords = int32_t __attribute__((vector_size(32)));

EDGESPEC_INLINE Words load_words(const uint8_t* p) {
  return Words(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(p)));
}
EDGESPEC_INLINE Words load_shorts(const uint8_t* p) {
  return Words(_mm256_cvtepu16_epi32(read_as<__m128i>(p)));
}
EDGESPEC_INLINE Words high_nibbles(Words x) { return x >> 4 & 0x0f0f0f0fu; }
EDGESPEC_INLINE Lanes to_lanes(Words x) { return __builtin_convertvector(SignedWords(x), Lanes); }
EDGESPEC_INLINE Lanes as_lanes(Words x) { return Lanes(x); }
EDGESPEC_INLINE Words look_up(const uint8_t* table, Words x) {
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read_as<__m128i>(table)), __m256i(x)));
}
// Stops the compiler from regrouping additions, which spills the sums to memory.
template <class Register> EDGESPEC_INLINE void keep_in_register([[maybe_unused]] Register& x) {
#ifndef EDGESPEC_EMULATE_X86
  __asm__ volatile("" : "+x"(x));
#endif
}
// Four bytes, to every lane. As a float, since that takes AMD's cores no arithmetic unit.
EDGESPEC_INLINE __m256i broadcast(const void* p) {
  return _mm256_castps_si256(_mm256_broadcast_ss(static_cast<const float*>(p)));
}
EDGESPEC_INLINE Words splat_word(const void* p) { return Words(broadcast(p)); }

}  // namespace
}  // namespace edgespec
