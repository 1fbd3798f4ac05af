// Reads a packed unit's scales and levels, a register of channels at a time. Each type is written
// once, for every instruction set. Include a lanes_*.h first.
#pragma once

#include "packing.h"

namespace edgespec {
namespace {

// One block's, for a whole panel. Each is a product of a type's two scales, and is exact.
struct alignas(64) Scales {
  float scale[2][kPanel];  // by group
  float offset[kPanel];
};

EDGESPEC_INLINE Lanes load_brain_half(const uint8_t* p) { return as_lanes(load_shorts(p) << 16); }

template <Packing P>
EDGESPEC_INLINE void unpack_scales(const uint8_t* unit, int channel, Scales* out) {
  const auto word = [&](int row) { return load_words(unit + word_at(kGrid<P>, row, channel)); };
  const uint8_t *first = unit + half_at(0, channel), *second = unit + half_at(1, channel);
  const Lanes scale = P == kMxfp4 ? load_brain_half(first) : load_half(first);
  if constexpr (P == kQ4_K || P == kQ5_K) {
    // Twelve bytes hold eight scales and eight minima of 6 bits.
    constexpr uint32_t kSix = 63 * kEachByte, kFour = 15 * kEachByte, kTwo = 48 * kEachByte;
    const Lanes minimum = splat(0) - load_half(second);
    const Words scales[2] = {word(0) & kSix, (word(2) & kFour) | (word(0) >> 2 & kTwo)};
    const Words minima[2] = {word(1) & kSix, (word(2) >> 4 & kFour) | (word(1) >> 2 & kTwo)};
    EDGESPEC_UNROLL
    for (int b = 0; b < 8; ++b) {
      store(out[b].scale[0] + channel, scale * to_lanes(scales[b / 4] >> b % 4 * 8 & 255u));
      store(out[b].offset + channel, minimum * to_lanes(minima[b / 4] >> b % 4 * 8 & 255u));
    }
  } else if constexpr (P == kQ6_K) {
    const Lanes small = scale * splat(0x1p-24f);  // a signed byte is read from the top of a word
    EDGESPEC_UNROLL
    for (int g = 0; g < 16; ++g)
      store(out[g / 2].scale[g % 2] + channel,
            small * to_lanes(word(g / 4) >> g % 4 * 8 << 24));
  } else if constexpr (P == kIq4Xs) {
    const Words low = word(0), high = load_shorts(second) << 4;
    EDGESPEC_UNROLL
    for (int b = 0; b < 8; ++b)
      store(out[b].scale[0] + channel,
            scale * to_lanes(((low >> 4 * b & 15u) | (high >> 2 * b & 48u)) - 32u));
  } else {
    store(out->scale[0] + channel, scale);
    if constexpr (kGrid<P>.offsets) store(out->offset + channel, load_half(second));
  }
}

template <Packing P> EDGESPEC_INLINE Words codes_at(const uint8_t* block, int channel, int step) {
  Words codes{};
  EDGESPEC_UNROLL
  for (int i = 0; i < kPieces; ++i) {
    const Piece piece = piece_of(kGrid<P>.bits, step, i);
    if (!piece.bits) break;
    const Words word = load_words(block + piece.word * kWordRow + 4 * channel);
    codes |= piece.shift == 4 ? high_nibbles(word) : word >> (piece.shift - piece.place) & piece.mask();
  }
  return codes;
}

struct Table {
  alignas(16) uint8_t bytes[16];
};

constexpr Table table_of(const Grid& grid) {
  constexpr int kNonLinear[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                1,    13,   25,  38,  53,  69,  89,  113};
  constexpr int kFp4[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  Table table{};
  for (int i = 0; i < 16; ++i)
    table.bytes[i] = uint8_t(grid.zero + (grid.levels == Levels::kFp4 ? kFp4 : kNonLinear)[i]);
  return table;
}

// Unsigned, one to a byte.
template <Packing P> EDGESPEC_INLINE Words levels_at(const uint8_t* block, int channel, int step) {
  const Words codes = codes_at<P>(block, channel, step);
  if constexpr (kGrid<P>.levels == Levels::kEven) {
    return codes;
  } else {
    static constexpr Table table = table_of(kGrid<P>);
    return look_up(table.bytes, codes);
  }
}

template <Packing P> EDGESPEC_INLINE Lanes floats_at(const uint8_t* block, int channel, int input) {
  if constexpr (P == kF32) return as_lanes(load_words(block + word_at(kGrid<P>, input, channel)));
  const uint8_t* half = block + half_at(input, channel);
  return P == kBf16 ? load_brain_half(half) : load_half(half);
}

}  // namespace
}  // namespace edgespec
