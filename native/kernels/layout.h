// Sizes and element access for the cache's pages, and what all kernels share.
//
// All of it is static: files built for different instruction sets include this, and the linker
// must never hand one file's copy to another.
#pragma once

#include <cstring>

#include "kernels.h"

#define EDGESPEC_INLINE static inline __attribute__((always_inline))
#if defined(EDGESPEC_NO_UNROLL)
#define EDGESPEC_UNROLL  // sanitized or emulated, unrolled kernels take minutes to compile
#elif defined(__clang__)
#define EDGESPEC_UNROLL _Pragma("unroll")
#else
#define EDGESPEC_UNROLL _Pragma("GCC unroll 32")
#endif
#define EDGESPEC_LAMBDA __attribute__((always_inline))
#define EDGESPEC_ROLLED _Pragma("GCC unroll 1")

namespace edgespec {

constexpr int kLine = 64;
constexpr int kStrip = 64;

// A 4-bit cache entry indexes these levels: Lloyd-Max for the near-normal rotated values.
alignas(16) static constexpr int8_t kLevels[16] = {6,  18,  30,  43,  58,  74,  95,  126,
                                                   -6, -18, -30, -43, -58, -74, -95, -126};
constexpr float kLevelUnit = 1.0f / 128;  // keeps cache scales in float16's normal range

template <class T> EDGESPEC_INLINE constexpr T least(T a, T b) { return a < b ? a : b; }
template <class T> EDGESPEC_INLINE constexpr T greatest(T a, T b) { return a > b ? a : b; }
EDGESPEC_INLINE constexpr int divide_up(int n, int unit) { return (n + unit - 1) / unit; }

EDGESPEC_INLINE constexpr size_t strip_bytes(int bits) { return size_t(kStrip) * bits / 8; }
EDGESPEC_INLINE constexpr size_t page_scale_bytes(int bits) { return bits == 16 ? 0 : 2 * kPage; }

template <class T> EDGESPEC_INLINE T read_as(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// Below 16 bits, strips lie as a dot product takes them: a word holds one column of four strips.
// At 4 bits, the next four strips are in the high halves of the same bytes.
constexpr int kStripGroup = 8;

EDGESPEC_INLINE constexpr size_t code_at(int bits, unsigned strip, unsigned column) {
  if (bits == 16) return 2 * (strip * kStrip + column);
  return 4 * ((bits == 8 ? strip / 4 : strip / 8) * kStrip + column) + strip % 4;
}

// One strip's share of the words that it lies in, below 16 bits.
struct StripField {
  size_t words;
  unsigned shift;
  uint32_t mask;
};

EDGESPEC_INLINE constexpr StripField field_of(int bits, unsigned strip) {
  const unsigned shift = strip % 4 * 8 + (bits == 4 ? strip & 4 : 0);
  return {code_at(bits, strip / 4 * 4, 0), shift, ((1u << bits) - 1) << shift};
}

EDGESPEC_INLINE void get_strip(const uint8_t* strips, int bits, int strip, uint32_t* codes) {
  const StripField field = field_of(bits, strip);
  for (int i = 0; i < kStrip; ++i)
    codes[i] = (read_as<uint32_t>(strips + field.words + 4 * i) & field.mask) >> field.shift;
}

EDGESPEC_INLINE void set_strip(uint8_t* strips, int bits, int strip, const uint32_t* codes) {
  const StripField field = field_of(bits, strip);
  for (int i = 0; i < kStrip; ++i) {
    uint8_t* at = strips + field.words + 4 * i;
    const uint32_t word = (read_as<uint32_t>(at) & ~field.mask) | codes[i] << field.shift;
    std::memcpy(at, &word, 4);
  }
}

static inline float half_to_float(uint16_t half) {
  const uint32_t magnitude = uint32_t(half & 0x7fff) << 13;
  // Multiplying moves the exponent to float32's bias, and gets subnormals right.
  const float scaled = read_as<float>(&magnitude) * 0x1p112f;
  uint32_t bits = read_as<uint32_t>(&scaled) | (uint32_t(half & 0x8000) << 16);
  if ((half & 0x7c00) == 0x7c00) bits |= 0x7f800000;
  return read_as<float>(&bits);
}

// Rounds to nearest even, as the hardware does. The value must be within float16's range.
static inline uint16_t float_to_half(float value) {
  const auto bits = read_as<uint32_t>(&value);
  const uint32_t sign = (bits >> 16) & 0x8000, magnitude = bits & 0x7fffffff;
  if (magnitude < 0x38800000) {
    const float aligned = read_as<float>(&magnitude) + 0.5f;  // its last place is 2^-24
    return uint16_t(sign | (read_as<uint32_t>(&aligned) - 0x3f000000));
  }
  return uint16_t(sign | ((magnitude - 0x38000000 + 0xfff + ((magnitude >> 13) & 1)) >> 13));
}

}  // namespace edgespec
