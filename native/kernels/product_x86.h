// The integer product on x86: a tile of two registers of channels by a few rows at a time, so that each
// broadcast of inputs serves two registers and each unpacked weight serves every row.
//
// The including file defines `Dot<P>`, whose `start` and `add` (of unsigned levels times four inputs)
// give each channel's exact integer sum, and whose `scaled` multiplies that by a weight's scale.
#pragma once

namespace edgespec {
namespace {

constexpr int kTileChannels = 2 * kLanes;
constexpr bool kHoldsBlock = kTileChannels == kPanel;
constexpr int kDirectRows = least(kSumRegisters / 2 - 1, 8);  // whose sums leave registers to unpack in

template <Packing P> struct FromPanel {
  const uint8_t* block;

  __attribute__((always_inline)) Words at(int channel, int step, int side) const {
    return levels_at<P>(block, channel + side * kLanes, step);
  }
};

struct Unpacked {
  Words levels[kPanel / kTileChannels][kSteps][2];

  template <Packing P> __attribute__((always_inline)) void unpack(const uint8_t* block) {
    EDGESPEC_ROLLED
    for (int tile = 0; tile < kPanel / kTileChannels; ++tile) {
      EDGESPEC_UNROLL
      for (int i = 0; i < 2 * kSteps; ++i) {
        Words step = FromPanel<P>{block}.at(tile * kTileChannels, i / 2, i % 2);
        keep_in_register(step);
        levels[tile][i / 2][i % 2] = step;
      }
    }
  }
  __attribute__((always_inline)) Words at(int channel, int step, int side) const {
    return levels[unsigned(channel) / kTileChannels][step][side];
  }
};

template <Packing P, int Rows, class Source>
EDGESPEC_INLINE void multiply_tile(const Source& source, int channel, int group, const Scales& scales,
                                   const ActivationBlock* input, float* out) {
  constexpr Grid grid = kGrid<P>;
  __asm__ volatile("" ::: "memory");  // or loads are shared between tiles, through the stack
  Words sums[Rows][2];
  EDGESPEC_UNROLL
  for (int r = 0; r < Rows; ++r) sums[r][0] = sums[r][1] = Dot<P>::start(input[r], group);
  EDGESPEC_UNROLL
  for (int i = 0; i < grid.group / 4; ++i) {
    const int step = group * grid.group / 4 + i;
    const Words weights[2] = {source.at(channel, step, 0), source.at(channel, step, 1)};
    EDGESPEC_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Words x = splat_word(input[r].values + 4 * step);
      EDGESPEC_UNROLL
      for (int side = 0; side < 2; ++side) {
        sums[r][side] = Dot<P>::add(sums[r][side], weights[side], x);
        keep_in_register(sums[r][side]);
      }
    }
  }
  const float* group_scales = scales.scale[group] + channel;
  const Lanes scale[2] = {load(group_scales), load(group_scales + kLanes)};
  EDGESPEC_UNROLL
  for (int r = 0; r < Rows; ++r) {
    const Lanes input_scale = splat(input[r].scale), input_sum = splat(input[r].sum);
    EDGESPEC_UNROLL
    for (int side = 0; side < 2; ++side) {
      const int at = channel + side * kLanes;
      const Lanes sum = Dot<P>::scaled(sums[r][side], scale[side]);
      Lanes total = fused(sum, input_scale, load(out + r * kPanel + at));
      if constexpr (grid.offsets) total = fused(load(scales.offset + at), input_sum, total);
      store(out + r * kPanel + at, total);
    }
  }
}

template <Packing P, int Rows, class Source>
EDGESPEC_INLINE void multiply_rows(const Source& source, const Scales& scales,
                                   const ActivationBlock* input, float* out) {
  EDGESPEC_ROLLED
  for (int channel = 0; channel < kPanel; channel += kTileChannels) {
    multiply_tile<P, Rows>(source, channel, 0, scales, input, out);
    if constexpr (kGrid<P>.group < kBlock) multiply_tile<P, Rows>(source, channel, 1, scales, input, out);
  }
}

template <Packing P, int Rows, class Source>
EDGESPEC_INLINE void multiply_up_to(const Source& source, const Scales& scales,
                                    const ActivationBlock* input, int rows, float* out) {
  if (rows == Rows) multiply_rows<P, Rows>(source, scales, input, out);
  else if constexpr (Rows > 1) multiply_up_to<P, Rows - 1>(source, scales, input, rows, out);
}

template <Packing P>
EDGESPEC_INLINE void multiply_direct(const uint8_t* block, const Scales& scales,
                                     const ActivationBlock* input, int rows, float* out) {
  multiply_up_to<P, kDirectRows>(FromPanel<P>{block}, scales, input, rows, out);
}

// Once unpacked, types with the same zero, group and offsets are alike, and share their code.
constexpr Packing first_alike(const Grid& grid, Packing other = kQ4_0) {
  const Grid first = grid_of(other);
  const bool alike = first.zero == grid.zero && first.offsets == grid.offsets;
  return alike && first.group == grid.group ? other : first_alike(grid, Packing(other + 1));
}

template <Packing P, int Rows>
EDGESPEC_INLINE void multiply_tiles(const Unpacked& block, const Scales& scales,
                                    const ActivationBlock* input, int rows, float* out) {
  for (; rows >= Rows; rows -= Rows, input += Rows, out += Rows * kPanel)
    multiply_rows<P, Rows>(block, scales, input, out);
  multiply_up_to<P, Rows - 1>(block, scales, input, rows, out);
}

template <Packing P>
__attribute__((noinline)) void multiply_cached(const Unpacked& block, const Scales& scales,
                                               const ActivationBlock* input, int rows, float* out) {
  multiply_tiles<P, 6>(block, scales, input, rows, out);
}

// For more rows than one tile has. 32 registers hold the block beside a small tile's sums, which
// beats a large tile that loads it. With 16, it waits in the L1 cache.
template <Packing P>
EDGESPEC_INLINE void unpack_and_multiply(const uint8_t* block, const Scales& scales,
                                         const ActivationBlock* input, int rows, float* out) {
  Unpacked unpacked;
  unpacked.unpack<P>(block);
  if constexpr (kHoldsBlock) multiply_tiles<P, 4>(unpacked, scales, input, rows, out);
  else multiply_cached<first_alike(kGrid<P>)>(unpacked, scales, input, rows, out);
}

template <Packing P> void multiply_in_tiles(const Product& job) {
  if (job.rows <= kDirectRows) sweep<P, multiply_direct<P>>(job);
  else sweep<P, unpack_and_multiply<P>>(job);
}

}  // namespace
}  // namespace edgespec
