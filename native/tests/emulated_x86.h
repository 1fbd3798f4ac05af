// The x86 intrinsics in portable C++: SIMDe's, and ours where SIMDe 0.7.4 lacks one or rounds
// differently from the hardware.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include "../kernels/layout.h"

// Inlined into the unrolled kernels, these loops would take minutes to compile.
#define EDGESPEC_SHIM static __attribute__((noinline, unused))

namespace edgespec::emulated {

using Bytes = int8_t __attribute__((vector_size(16)));
using Words = int32_t __attribute__((vector_size(64)));

// SIMDe multiplies, rounds and then adds.
template <class Floats> EDGESPEC_SHIM Floats fused(Floats a, Floats b, Floats c) {
  for (size_t i = 0; i < sizeof c / sizeof(float); ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

template <class Floats, class Halves> EDGESPEC_SHIM Floats from_halves(Halves halves) {
  Floats floats{};
  for (size_t i = 0; i < sizeof halves / 2; ++i)
    floats[i] = half_to_float(read_as<uint16_t>(reinterpret_cast<const char*>(&halves) + 2 * i));
  return floats;
}

template <class Halves, class Floats> EDGESPEC_SHIM Halves to_halves(Floats floats) {
  uint16_t halves[sizeof(Halves) / 2];
  for (size_t i = 0; i < sizeof(Halves) / 2; ++i) halves[i] = float_to_half(floats[i]);
  return read_as<Halves>(halves);
}

EDGESPEC_SHIM __m512i nearest_words(__m512 floats) {
  Words words{};
  for (int i = 0; i < 16; ++i) words[i] = int32_t(__builtin_rintf(floats[i]));
  return __m512i(words);
}

EDGESPEC_SHIM __m512i widen_shorts(__m256i x) {
  using Shorts = uint16_t __attribute__((vector_size(32)));
  return __m512i(__builtin_convertvector(Shorts(x), Words));
}
EDGESPEC_SHIM __m512i shuffle(__m512i table, __m512i x) { return simde_mm512_shuffle_epi8(table, x); }
EDGESPEC_SHIM __m128i narrow_words(__m512i x) {
  return __m128i(__builtin_convertvector(Words(x), Bytes));
}
EDGESPEC_SHIM __m256i dot(__m256i sum, __m256i a, __m256i b) {
  return simde_mm256_dpbusd_epi32(sum, a, b);
}
EDGESPEC_SHIM __m512i dot(__m512i sum, __m512i a, __m512i b) {
  return simde_mm512_dpbusd_epi32(sum, a, b);
}
EDGESPEC_SHIM __m512 permute(__m512i indices, __m512 x) {
  return simde_mm512_permutexvar_ps(indices, x);
}

}  // namespace edgespec::emulated

#undef _mm256_fmadd_ps
#define _mm256_fmadd_ps emulated::fused
#undef _mm512_fmadd_ps
#define _mm512_fmadd_ps emulated::fused
#undef _mm256_cvtph_ps
#define _mm256_cvtph_ps emulated::from_halves<__m256>
#undef _mm512_cvtph_ps
#define _mm512_cvtph_ps emulated::from_halves<__m512>
#undef _mm256_cvtps_ph
#define _mm256_cvtps_ph(x, rounding) emulated::to_halves<__m128i>(x)
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(x, rounding) emulated::to_halves<__m256i>(x)
#undef _mm512_cvtps_epi32
#define _mm512_cvtps_epi32 emulated::nearest_words
#undef _mm512_cvtepi32_ps
#define _mm512_cvtepi32_ps(x) __builtin_convertvector(emulated::Words(x), __m512)
#undef _mm512_cvtepi32_epi8
#define _mm512_cvtepi32_epi8 emulated::narrow_words
#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 emulated::dot
#undef _mm512_dpbusd_epi32
#define _mm512_dpbusd_epi32 emulated::dot
#undef _mm512_permutexvar_ps
#define _mm512_permutexvar_ps emulated::permute
#undef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32 emulated::widen_shorts
#undef _mm512_shuffle_epi8
#define _mm512_shuffle_epi8 emulated::shuffle
