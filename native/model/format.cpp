// Where each stored type keeps its scales and codes. Packing moves them, and changes none.
#include "format.h"

#include <stdexcept>

namespace edgespec {
namespace {

constexpr uint32_t kNibbles = 15 * kEachByte;

EDGESPEC_INLINE uint32_t word(const uint8_t* p) { return read_as<uint32_t>(p); }

// Byte i holds input i below input i + 16.
EDGESPEC_INLINE uint32_t split_nibbles(const uint8_t* p, int step) {
  return word(p + step % 4 * 4) >> step / 4 * 4 & kNibbles;
}

// Byte i holds input i of an even block below that of the next.
EDGESPEC_INLINE uint32_t paired_nibbles(const uint8_t* p, int block, int step) {
  return word(p + block / 2 * kBlock + 4 * step) >> block % 2 * 4 & kNibbles;
}

// Bit i is the fifth of input i.
EDGESPEC_INLINE uint32_t fifth_bits(const uint8_t* p, int step) {
  return ((word(p) >> 4 * step & 15) * 0x00204081 & kEachByte) << 4;
}

// The four codes of a step, one to a byte.
template <Packing P, bool Bundled>
EDGESPEC_INLINE uint32_t stored_codes(const uint8_t* unit, int block, int step) {
  if constexpr (Bundled && P == kQ4_0) {
    const uint32_t two = read_as<uint16_t>(unit + 2 * step), apart = (two | two << 8) & 0x00ff00ff;
    return (apart | apart << 4) & kNibbles;
  }
  switch (P) {
    case kQ4_1: return split_nibbles(unit + 4, step);
    case kQ5_0: return split_nibbles(unit + 6, step) | fifth_bits(unit + 2, step);
    case kQ5_1: return split_nibbles(unit + 8, step) | fifth_bits(unit + 4, step);
    case kQ8_0: return Bundled ? word(unit + 4 * step) : word(unit + 2 + 4 * step) ^ 128 * kEachByte;
    case kQ4_K: return paired_nibbles(unit + 16, block, step);
    case kQ5_K:
      return paired_nibbles(unit + 48, block, step) |
             (word(unit + 16 + 4 * step) >> block & kEachByte) << 4;
    case kQ6_K:
      return (word(unit + block / 4 * 64 + block % 2 * 32 + 4 * step) >> (block & 2) * 2 & kNibbles) |
             (word(unit + 128 + block / 4 * 32 + 4 * step) >> block % 4 * 2 & 3 * kEachByte) << 4;
    case kIq4Xs: return split_nibbles(unit + 8 + 16 * block, step);
    case kMxfp4: return split_nibbles(unit + 1, step);
    default: return split_nibbles(unit + 2, step);
  }
}

// MXFP4's exponent as a bfloat16, halved since its levels are doubled. From 2^64 on it is infinite.
uint16_t power_of_two(int exponent) {
  return uint16_t(exponent < 2 ? 0x20 << exponent : exponent < 192 ? (exponent - 1) << 7 : 0x7f80);
}

template <Packing P, bool Bundled>
EDGESPEC_INLINE bool pack_channel(const uint8_t* stored, const uint16_t* scale, uint8_t* unit,
                                  int channel) {
  constexpr Grid grid = kGrid<P>;
  constexpr uint16_t kExponent = P == kBf16 || P == kMxfp4 ? 0x7f80 : 0x7c00;
  const uint8_t* halves = stored + (P == kQ6_K ? 208 : 0);
  const uint8_t* words = stored + (P == kQ6_K ? 192 : 2 * grid.halves);
  bool finite = true;
  for (int i = 0; i < grid.halves; ++i) {
    const uint16_t half =
        Bundled ? *scale : P == kMxfp4 ? power_of_two(*stored) : read_as<uint16_t>(halves + 2 * i);
    finite &= (half & kExponent) != kExponent || (P == kIq4Xs && i == 1);  // that one is integers
    std::memcpy(unit + half_at(i, channel), &half, 2);
  }
  for (int i = 0; i < grid.words; ++i) {
    finite &= P != kF32 || (~word(words + 4 * i) & 0x7f800000);
    std::memcpy(unit + word_at(grid, i, channel), words + 4 * i, 4);
  }
  for (int block = 0; grid.bits && block < grid.blocks; ++block) {
    uint32_t packed[kSteps] = {};
    EDGESPEC_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t codes = stored_codes<P, Bundled>(stored, block, step);
      EDGESPEC_UNROLL
      for (int i = 0; i < kPieces; ++i)
        if (const Piece piece = piece_of(grid.bits, step, i); piece.bits)
          packed[piece.word] |= (codes & piece.mask()) << (piece.shift - piece.place);
    }
    EDGESPEC_UNROLL
    for (int i = 0; i < grid.bits; ++i)
      std::memcpy(unit + block_at(grid, block) + i * kWordRow + 4 * channel, packed + i, 4);
  }
  return finite;
}

template <Packing P, bool Bundled>
constexpr int kStoredBytes = int(unit_bytes(kGrid<P>)) / kPanel - (Bundled ? 2 : P == kMxfp4);

template <Packing P, bool Bundled> bool pack_panel(const StoredPanel& stored, uint8_t* panel) {
  const auto [values, scales, rows, units] = stored;
  bool finite = true;
  for (int unit = 0; unit < units; ++unit, panel += unit_bytes(kGrid<P>)) {
    for (int channel = 0; channel < rows; ++channel) {
      const size_t at = size_t(channel) * units + unit;
      finite &= pack_channel<P, Bundled>(values + at * kStoredBytes<P, Bundled>,
                                         Bundled ? scales + at : nullptr, panel, channel);
    }
  }
  return finite;
}

template <Packing P, bool Bundled = false> WeightFormat stored_as(const char* name) {
  return {name, P, kStoredBytes<P, Bundled>, Bundled, pack_panel<P, Bundled>};
}

}  // namespace

const std::vector<WeightFormat>& weight_formats() {
  static const std::vector<WeightFormat> formats = {
      stored_as<kQ4_0, true>("int4"), stored_as<kQ8_0, true>("int8"), stored_as<kF16>("f16"),
      stored_as<kQ4_0>("Q4_0"),       stored_as<kQ4_1>("Q4_1"),       stored_as<kQ5_0>("Q5_0"),
      stored_as<kQ5_1>("Q5_1"),       stored_as<kQ8_0>("Q8_0"),       stored_as<kQ4_K>("Q4_K"),
      stored_as<kQ5_K>("Q5_K"),       stored_as<kQ6_K>("Q6_K"),       stored_as<kIq4Nl>("IQ4_NL"),
      stored_as<kIq4Xs>("IQ4_XS"),    stored_as<kMxfp4>("MXFP4"),     stored_as<kF16>("F16"),
      stored_as<kBf16>("BF16"),       stored_as<kF32>("F32"),
  };
  return formats;
}

const WeightFormat& format_named(const std::string& name) {
  for (const WeightFormat& format : weight_formats())
    if (name == format.name) return format;
  throw std::invalid_argument("a weight format is unknown");
}

}  // namespace edgespec
