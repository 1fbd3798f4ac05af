// The float operations that the shared kernels are written in, one lane at a time.
// Each lanes_*.h provides these same names for its own register width.
#pragma once

#include "layout.h"

namespace edgespec {
namespace {

using Lanes = float;
constexpr int kLanes = 1;
constexpr int kSumRegisters = 12;  // that a loop can fill with sums, and still have room to work
constexpr int kByteZero = 128;     // 0 where a dot product takes signed bytes on both sides

EDGESPEC_INLINE Lanes splat(float x) { return x; }
EDGESPEC_INLINE Lanes load(const float* p) { return *p; }
EDGESPEC_INLINE void store(float* p, Lanes x) { *p = x; }
#if defined(_WIN32) && defined(__x86_64__)
// MinGW's fmaf rounds more than once. In doubles the product is exact, and rounding the sum twice
// matters only if it lands midway between two floats. Such a sum is nudged towards what it lost.
EDGESPEC_INLINE Lanes fused(Lanes a, Lanes b, Lanes c) {
  const double product = double(a) * b, sum = product + c;
  uint64_t bits = read_as<uint64_t>(&sum);
  if (bits & 0xfffffff) return float(sum);
  const double added = sum - product, lost = (product - (sum - added)) + (c - added);
  if (lost > 0 || lost < 0) bits += (lost > 0) == (sum > 0) ? 1 : -1;
  return float(read_as<double>(&bits));
}
#else
EDGESPEC_INLINE Lanes fused(Lanes a, Lanes b, Lanes c) { return __builtin_fmaf(a, b, c); }
#endif
EDGESPEC_INLINE Lanes maximum(Lanes a, Lanes b) { return a > b ? a : b; }
EDGESPEC_INLINE Lanes minimum(Lanes a, Lanes b) { return a < b ? a : b; }
// x where a > b, and zero elsewhere.
EDGESPEC_INLINE Lanes where_greater(Lanes a, Lanes b, Lanes x) { return a > b ? x : 0.0f; }
// Moves the low bits of the mantissa into the exponent.
EDGESPEC_INLINE Lanes shift_to_exponent(Lanes x) {
  const uint32_t bits = read_as<uint32_t>(&x) << 23;
  return read_as<float>(&bits);
}
// Lane i takes lane i ^ Distance.
template <int Distance> EDGESPEC_INLINE Lanes swapped(Lanes x) { return x; }
EDGESPEC_INLINE float first_lane(Lanes x) { return x; }

EDGESPEC_INLINE Lanes load_half(const uint8_t* p) { return half_to_float(read_as<uint16_t>(p)); }
EDGESPEC_INLINE void store_half(uint16_t* p, Lanes x) { *p = float_to_half(x); }
// x holds whole numbers from -127 to 127.
EDGESPEC_INLINE void store_int8(int8_t* p, Lanes x) { *p = int8_t(x); }

// A whole number for each lane, which `to_lanes` reads as signed.
using Words = uint32_t;
using SignedWords = int32_t;

EDGESPEC_INLINE Words load_words(const uint8_t* p) { return read_as<Words>(p); }
EDGESPEC_INLINE Words load_shorts(const uint8_t* p) { return read_as<uint16_t>(p); }
EDGESPEC_INLINE Words high_nibbles(Words x) { return x >> 4 & 0x0f0f0f0fu; }
EDGESPEC_INLINE Lanes to_lanes(Words x) { return float(int32_t(x)); }
EDGESPEC_INLINE Lanes as_lanes(Words x) { return read_as<float>(&x); }
// Each byte, which is under 16, is replaced by that entry of the table.
EDGESPEC_INLINE Words look_up(const uint8_t* table, Words x) {
  Words found = 0;
  for (int shift = 0; shift < 32; shift += 8) found |= Words(table[x >> shift & 15]) << shift;
  return found;
}
EDGESPEC_INLINE Words splat_word(const void* p) { return read_as<Words>(p); }
// Hides a value from the compiler, which then cannot regroup or drop the work that leads to it.
EDGESPEC_INLINE void keep_in_register(Words& x) { __asm__ volatile("" : "+r"(x)); }

}  // namespace
}  // namespace edgespec
