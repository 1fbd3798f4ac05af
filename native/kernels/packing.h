// How each type of weight lies in a panel. It keeps the very numbers of the type that it is named
// after, in as many bytes. Only MXFP4 grows, by a byte a block.
//
// A panel is a run of units. A unit has rows of 16-bit fields, then rows of 32-bit words for small
// scales, then each block's rows of words for codes. A row has one entry for each channel.
#pragma once

#include "layout.h"

namespace edgespec {

enum class Levels { kEven, kNonLinear, kFp4 };

// A weight is scale * (level - zero), or with offsets, scale * level + offset.
struct Grid {
  int bits;    // of a code; 0 for floats
  int blocks;  // in a unit
  int halves, words;
  int zero = 0;
  bool offsets = false;
  Levels levels = Levels::kEven;  // where they are not even, a code picks one from a table
  int group = kBlock;             // weights that share a scale
};

EDGESPEC_INLINE constexpr Grid grid_of(Packing packing) {
  switch (packing) {
    case kQ4_0: return {4, 1, 1, 0, 8};
    case kQ4_1: return {4, 1, 2, 0, 0, true};
    case kQ5_0: return {5, 1, 1, 0, 16};
    case kQ5_1: return {5, 1, 2, 0, 16, true};  // centred, its sums fit 16 bits
    case kQ8_0: return {8, 1, 1, 0, 128};
    case kQ4_K: return {4, 8, 2, 3, 0, true};
    case kQ5_K: return {5, 8, 2, 3, 16, true};
    case kQ6_K: return {6, 8, 1, 4, 32, false, Levels::kEven, 16};
    case kIq4Nl: return {4, 1, 1, 0, 128, false, Levels::kNonLinear};
    case kIq4Xs: return {4, 8, 2, 1, 128, false, Levels::kNonLinear};
    case kMxfp4: return {4, 1, 1, 0, 16, false, Levels::kFp4};
    case kF32: return {0, 1, 0, kBlock};
    default: return {0, 1, kBlock, 0};
  }
}
template <Packing P> static constexpr Grid kGrid = grid_of(P);

template <Packing P> struct Tag {
  static constexpr Packing value = P;
};

// Calls visit(Tag<packing>()).
template <int Next = 0, class Visit>
EDGESPEC_INLINE void with_packing(Packing packing, const Visit& visit) {
  if (packing == Next) visit(Tag<Packing(Next)>());
  else if constexpr (Next < kF32) with_packing<Next + 1>(packing, visit);
}

constexpr size_t kHalfRow = 2 * kPanel, kWordRow = 4 * kPanel;

EDGESPEC_INLINE constexpr size_t half_at(int row, int channel) { return row * kHalfRow + 2 * channel; }
EDGESPEC_INLINE constexpr size_t word_at(const Grid& grid, int row, int channel) {
  return grid.halves * kHalfRow + row * kWordRow + 4 * channel;
}
EDGESPEC_INLINE constexpr size_t block_at(const Grid& grid, int block) {
  return word_at(grid, grid.words + block * grid.bits, 0);
}
EDGESPEC_INLINE constexpr size_t unit_bytes(const Grid& grid) { return block_at(grid, grid.blocks); }

// A step is four consecutive inputs, whose codes fill a word, one to a byte.
constexpr int kSteps = kBlock / 4;
constexpr uint32_t kEachByte = 0x01010101;

// Some bits of a step's codes: where they lie in a block's words, and where in the codes.
struct Piece {
  int word, shift, bits, place;

  __attribute__((always_inline)) constexpr uint32_t mask() const {
    return ((1u << bits) - 1) * kEachByte << place;
  }
};
constexpr int kPieces = 3;

// Most steps lie whole in the low bits of a word, and the rest share the bits above them.
EDGESPEC_INLINE constexpr Piece piece_of(int bits, int step, int i) {
  if (bits == 4) return {step % 4, step / 4 * 4, i ? 0 : 4, 0};
  if (bits == 6) {
    if (step % 4 == 3) return {step / 4 * 3 + i, 6, 2, 2 * i};
    return {step / 4 * 3 + step % 4, 0, i ? 0 : 6, 0};
  }
  if (step < bits) return {step, 0, i ? 0 : bits, 0};
  if (i == 0) return {step - 5, 5, 3, 0};
  return step < 7 ? Piece{step - 2, 5, i == 1 ? 2 : 0, 3} : Piece{2 + i, 7, 1, 2 + i};
}

}  // namespace edgespec
