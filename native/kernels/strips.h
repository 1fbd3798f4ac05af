// Multiplies a cache page by many queries: its keys by their vectors, or its values by their weights.
// A page is unpacked once, into the L1 cache, and a tile of queries keeps its sums in registers.
//
// The including file defines `dot_bytes(sum, a, b)`, which adds four products to each lane. The bytes
// of `b` are signed, and those of `a` are signed or unsigned as `kByteZero` is 0 or 128.
// `kDotRegisters` is how many such sums fit the registers.
#pragma once

#include <type_traits>

#include "sweep.h"

namespace edgespec {
namespace {

constexpr int kStripRegisters = kStrip / kLanes;

// How many registers of a strip a tile of queries takes at a time.
EDGESPEC_INLINE constexpr int span_for(int queries, int sums, int span = kStripRegisters) {
  return span * queries <= sums ? span : span_for(queries, sums, span / 2);
}

struct Strips {
  const uint8_t* first;
  int bits, count;
  uintptr_t upcoming;  // like ones, to prefetch meanwhile
};

// One row for each query.
template <class T> struct Rows {
  T* first;
  size_t stride;

  __attribute__((always_inline)) T* operator[](int row) const { return first + row * stride; }
  __attribute__((always_inline)) Rows from(int row, int column = 0) const {
    return {first + row * stride + column, stride};
  }
};

// Calls visit(tile's size as a constant, its first query). The last tile takes what is left.
template <int Size, class Visit> EDGESPEC_INLINE void each_tile(int first, int end, const Visit& visit) {
  for (; end - first >= Size; first += Size) visit(std::integral_constant<int, Size>(), first);
  if constexpr (Size > 1) each_tile<Size - 1>(first, end, visit);
}

// sums[q][i] = add(sums[q][i], strip(i), factor(q)), holding whichever of the two are fewer.
template <int Queries, int Span, class Sum, class Strip, class Factor, class Add>
EDGESPEC_INLINE void add_outer_product(Sum (&sums)[Queries][Span], const Strip& strip,
                                       const Factor& factor, const Add& add) {
  constexpr bool kHoldStrip = Span <= Queries;
  constexpr int kHeld = kHoldStrip ? Span : Queries;
  Sum held[kHeld];
  EDGESPEC_UNROLL
  for (int j = 0; j < kHeld; ++j) held[j] = kHoldStrip ? strip(j) : factor(j);
  EDGESPEC_UNROLL
  for (int k = 0; k < Queries * Span / kHeld; ++k) {
    const Sum passing = kHoldStrip ? factor(k) : strip(k);
    EDGESPEC_UNROLL
    for (int j = 0; j < kHeld; ++j) {
      if constexpr (kHoldStrip) sums[k][j] = add(sums[k][j], held[j], passing);
      else sums[j][k] = add(sums[j][k], passing, held[j]);
    }
  }
}

// Reads `strips` as floats of `Bits`. Their own `bits` only set the pace of prefetching.
template <int Bits, int Queries>
__attribute__((noinline)) void add_float_tile(Strips strips, Rows<const float> factors, Rows<float> out) {
  constexpr int kSpan = span_for(Queries, kSumRegisters), kWidth = kSpan * kLanes;
  const size_t pace = kWidth * strips.bits / 8;
  uintptr_t ahead = strips.upcoming;
  for (int start = 0; start < kStrip; start += kWidth) {
    Lanes sums[Queries][kSpan];
    EDGESPEC_UNROLL
    for (int i = 0; i < Queries * kSpan; ++i)
      sums[i / kSpan][i % kSpan] = load(out[i / kSpan] + start + i % kSpan * kLanes);
    const uint8_t* strip = strips.first + start * Bits / 8;
    for (int s = 0; s < strips.count; ++s, strip += strip_bytes(Bits), ahead += pace) {
      fetch<2>(ahead);
      if (2 * kWidth > kLine) fetch<2>(ahead + kLine);
      add_outer_product(
          sums,
          [&](int i) EDGESPEC_LAMBDA {
            if constexpr (Bits == 16) return load_half(strip + 2 * i * kLanes);
            else return load(reinterpret_cast<const float*>(strip) + i * kLanes);
          },
          [&](int q) EDGESPEC_LAMBDA { return splat(factors[q][s]); },
          [](Lanes sum, Lanes x, Lanes factor) EDGESPEC_LAMBDA { return fused(factor, x, sum); });
    }
    EDGESPEC_UNROLL
    for (int i = 0; i < Queries * kSpan; ++i)
      store(out[i / kSpan] + start + i % kSpan * kLanes, sums[i / kSpan][i % kSpan]);
  }
}

constexpr int kFloatTile = 6;

template <int Bits>
void add_float_tiles(const Strips& strips, Rows<const float> factors, Rows<float> out, int queries) {
  each_tile<kFloatTile>(0, queries, [&](auto size, int q) {
    add_float_tile<Bits, size>(strips, factors.from(q), out.from(q));
  });
}

// Up to kStrip of 8 or 16 bits.
void widen_strips(const Strips& strips, float (*out)[kStrip]) {
  if (strips.bits == 16) {
    for (int s = 0; s < strips.count; ++s) {
      EDGESPEC_UNROLL
      for (int i = 0; i < kStrip; i += kLanes)
        store(out[s] + i, load_half(strips.first + s * strip_bytes(16) + 2 * i));
    }
    return;
  }
  for (int s = 0; s < strips.count; s += 4) {
    EDGESPEC_UNROLL
    for (int i = 0; i < kStrip; i += kLanes) {
      const Words four = load_words(strips.first + code_at(8, s, i));
      EDGESPEC_UNROLL
      for (int j = 0; j < 4; ++j)
        store(out[s + j] + i, to_lanes(Words(SignedWords(four << (24 - 8 * j)) >> 24)));
    }
  }
}

// out[q][0..64) += factors[q][s] * strips[s][0..64), for each strip s in turn. They have 8 or 16 bits.
void add_float_products(const Strips& strips, Rows<const float> factors, Rows<float> out, int queries) {
  // A few tiles convert as they go, which costs less than a way through the cache.
  if (strips.bits == 16 && queries <= 4 * kFloatTile)
    return add_float_tiles<16>(strips, factors, out, queries);
  alignas(64) float floats[kStrip][kStrip];
  for (int s = 0; s < strips.count; s += kStrip) {
    const size_t offset = s * strip_bytes(strips.bits);
    Strips part{strips.first + offset, strips.bits, least(kStrip, strips.count - s),
                strips.upcoming + offset};
    widen_strips(part, floats);
    part.first = reinterpret_cast<const uint8_t*>(floats);
    add_float_tiles<32>(part, factors.from(0, s), out, queries);
  }
}

// Numbers rounded to 7 bits, so that a pair of their products with bytes fits AVX2's 16-bit sums.
struct Rounded {
  Rows<int8_t> values;
  float scales[kMaxQueries];
  int32_t starts[kMaxQueries];  // of a query's sums, to undo the keys' kByteZero
};

// Keys are the first factor of dot_bytes. Values are the second, as weights are never negative.
template <bool Keys, int Queries>
__attribute__((noinline)) void add_byte_tile(Strips strips, const Rounded& factors, int first,
                                             Rows<float> out) {
  constexpr int kSpan = span_for(Queries, kDotRegisters), kWidth = kSpan * kLanes;
  const Rows<int8_t> values = factors.values.from(first);
  const size_t pace = kWidth * strips.bits / 2;
  uintptr_t ahead = strips.upcoming;
  for (int start = 0; start < kStrip; start += kWidth) {
    Words sums[Queries][kSpan];
    EDGESPEC_UNROLL
    for (int i = 0; i < Queries * kSpan; ++i)
      sums[i / kSpan][i % kSpan] = Keys ? splat_word(factors.starts + first + i / kSpan) : Words{};
    const uint8_t* four = strips.first + 4 * start;
    for (int s = 0; s < strips.count; s += 4, four += 4 * kStrip, ahead += pace) {
      EDGESPEC_UNROLL
      for (int line = 0; line < 4 * kWidth; line += kLine) fetch<2>(ahead + line);
      add_outer_product(
          sums, [&](int i) EDGESPEC_LAMBDA { return load_words(four + 4 * i * kLanes); },
          [&](int q) EDGESPEC_LAMBDA { return splat_word(values[q] + s); },
          [](Words sum, Words x, Words factor) EDGESPEC_LAMBDA {
            return Keys ? dot_bytes(sum, x, factor) : dot_bytes(sum, factor, x);
          });
    }
    EDGESPEC_UNROLL
    for (int i = 0; i < Queries * kSpan; ++i) {
      float* at = out[first + i / kSpan] + start + i % kSpan * kLanes;
      const Lanes sum = to_lanes(sums[i / kSpan][i % kSpan]);
      const Lanes scale = splat(factors.scales[first + i / kSpan]);
      store(at, Keys ? sum * scale : fused(sum, scale, load(at)));
    }
  }
}

constexpr Table cache_levels(int zero) {
  Table table{};
  for (int i = 0; i < 16; ++i) table.bytes[i] = uint8_t(kLevels[i] + zero);
  return table;
}

// From 4 or 8 bits, to bytes with `Zero` added. It goes on to a whole group of strips.
template <int Zero> void unpack_strips(const Strips& strips, Words* out) {
  static constexpr Table levels = cache_levels(Zero);
  for (int s = 0; s < strips.count; s += kStripGroup, out += 2 * kStripRegisters) {
    const uint8_t* codes = strips.first + s * strip_bytes(strips.bits);
    if (strips.bits == 8) {
      EDGESPEC_UNROLL
      for (int i = 0; i < 2 * kStripRegisters; ++i)
        out[i] = load_words(codes + 4 * i * kLanes) ^ Zero * kEachByte;
    } else {
      EDGESPEC_UNROLL
      for (int i = 0; i < kStripRegisters; ++i) {
        const Words both = load_words(codes + 4 * i * kLanes);
        out[i] = look_up(levels.bytes, both & 15 * kEachByte);
        out[kStripRegisters + i] = look_up(levels.bytes, high_nibbles(both));
      }
    }
  }
}

// With exact integer sums. Keys set `out`, and values add to it.
template <bool Keys>
void add_byte_products(Strips strips, const Rounded& factors, Rows<float> out, int queries) {
  constexpr int kZero = Keys ? kByteZero : 0;
  Words bytes[(Keys ? kMaxHeadDim : kPage) / 4 * kStripRegisters];
  if (strips.bits == 4 || kZero) {
    unpack_strips<kZero>(strips, bytes);
    strips.first = reinterpret_cast<const uint8_t*>(bytes);
  }
  each_tile<least(kDotRegisters / 2, kFloatTile)>(0, queries, [&](auto size, int q) {
    add_byte_tile<Keys, size>(strips, factors, q, out);
  });
}

}  // namespace
}  // namespace edgespec
