// The x86 intrinsics in portable C++: SIMDe's, and ours where SIMDe 0.7.4 lacks one or rounds
// differently from the hardware.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include "../kernels/layout.h"

namespace edgespec::emulated {

using Bytes = int8_t __attribute__((vector_size(16)));
using Words = int32_t __attribute__((vector_size(64)));

// SIMDe multiplies, rounds and then adds.
template <class Floats> static Floats fused(Floats a, Floats b, Floats c) {
  for (size_t i = 0; i < sizeof c / sizeof(float); ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

template <class Floats, class Halves> static Floats from_halves(Halves halves) {
  Floats floats{};
  for (size_t i = 0; i < sizeof halves / 2; ++i)
    floats[i] = half_to_float(read_as<uint16_t>(reinterpret_cast<const char*>(&halves) + 2 * i));
  return floats;
}

template <class Halves, class Floats> static Halves to_halves(Floats floats) {
  uint16_t halves[sizeof(Halves) / 2];
  for (size_t i = 0; i < sizeof(Halves) / 2; ++i) halves[i] = float_to_half(floats[i]);
  return read_as<Halves>(halves);
}

static inline __m512i nearest_words(__m512 floats) {
  Words words{};
  for (int i = 0; i < 16; ++i) words[i] = int32_t(__builtin_rintf(floats[i]));
  return __m512i(words);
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
#undef _mm512_cvtepi8_epi32
#define _mm512_cvtepi8_epi32(x) __m512i(__builtin_convertvector(emulated::Bytes(x), emulated::Words))
#undef _mm512_cvtepi32_epi8
#define _mm512_cvtepi32_epi8(x) __m128i(__builtin_convertvector(emulated::Words(x), emulated::Bytes))
#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
