// The integer product on 256-bit registers: a tile of 16 channels by a few rows at a time, so that
// each broadcast of inputs serves two registers and each unpacked weight serves every row.
//
// The including file defines `Dot<P>`, whose `start`, `add` (of unsigned levels times four inputs)
// and `value` give each channel's exact integer sum.
#pragma once

namespace edgespec {
namespace {

constexpr int kTileRows = 6;  // their twelve sums leave four registers to work in
constexpr int kTileChannels = 2 * kLanes;

template <Packing P> struct FromPanel {
  const uint8_t* block;

  __attribute__((always_inline)) __m256i at(int channel, int step, int side) const {
    return __m256i(levels_at<P>(block, channel + side * kLanes, step));
  }
};

struct FromCache {
  const __m256i (*levels)[kSteps][2];

  __attribute__((always_inline)) __m256i at(int channel, int step, int side) const {
    return levels[unsigned(channel) / kTileChannels][step][side];
  }
};

template <Packing P, int Rows, class Source>
EDGESPEC_INLINE void multiply_tile(Source source, int channel, int group, const Scales& scales,
                                   const ActivationBlock* input, float* out) {
  constexpr Grid grid = kGrid<P>;
  __asm__ volatile("" ::: "memory");  // or loads are shared between tiles, through the stack
  __m256i sums[Rows][2];
  EDGESPEC_UNROLL
  for (int r = 0; r < Rows; ++r) sums[r][0] = sums[r][1] = Dot<P>::start(input[r], group);
  EDGESPEC_UNROLL
  for (int i = 0; i < grid.group / 4; ++i) {
    const int step = group * grid.group / 4 + i;
    const __m256i weights[2] = {source.at(channel, step, 0), source.at(channel, step, 1)};
    EDGESPEC_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const __m256i x = broadcast(input[r].values + 4 * step);
      EDGESPEC_UNROLL
      for (int side = 0; side < 2; ++side) {
        sums[r][side] = Dot<P>::add(sums[r][side], weights[side], x);
        keep_in_register(sums[r][side]);
      }
    }
  }
  EDGESPEC_UNROLL
  for (int r = 0; r < Rows; ++r) {
    const Lanes input_scale = splat(input[r].scale), input_sum = splat(input[r].sum);
    EDGESPEC_UNROLL
    for (int side = 0; side < 2; ++side) {
      const int at = channel + side * kLanes;
      const Lanes sum = Dot<P>::value(sums[r][side]) * load(scales.scale[group] + at);
      Lanes total = fused(sum, input_scale, load(out + r * kPanel + at));
      if constexpr (grid.offsets) total = fused(load(scales.offset + at), input_sum, total);
      store(out + r * kPanel + at, total);
    }
  }
}

template <Packing P, int Rows, class Source>
EDGESPEC_INLINE void multiply_rows(Source source, const Scales& scales, const ActivationBlock* input,
                                   float* out) {
  EDGESPEC_ROLLED
  for (int channel = 0; channel < kPanel; channel += kTileChannels) {
    multiply_tile<P, Rows>(source, channel, 0, scales, input, out);
    if constexpr (kGrid<P>.group < kBlock) multiply_tile<P, Rows>(source, channel, 1, scales, input, out);
  }
}

template <Packing P, int Rows, class Source>
EDGESPEC_INLINE void multiply_up_to(Source source, const Scales& scales, const ActivationBlock* input,
                                    int rows, float* out) {
  if (rows == Rows) multiply_rows<P, Rows>(source, scales, input, out);
  else if constexpr (Rows > 1) multiply_up_to<P, Rows - 1>(source, scales, input, rows, out);
}

// Once unpacked, types with the same zero, group and offsets are alike, and share their code.
constexpr Packing first_alike(const Grid& grid, Packing other = kQ4_0) {
  const Grid first = grid_of(other);
  const bool alike = first.zero == grid.zero && first.offsets == grid.offsets;
  return alike && first.group == grid.group ? other : first_alike(grid, Packing(other + 1));
}

template <Packing P>
__attribute__((noinline)) void multiply_cached(FromCache source, const Scales& scales,
                                               const ActivationBlock* input, int rows, float* out) {
  for (; rows >= kTileRows; rows -= kTileRows, input += kTileRows, out += kTileRows * kPanel)
    multiply_rows<P, kTileRows>(source, scales, input, out);
  multiply_up_to<P, kTileRows - 1>(source, scales, input, rows, out);
}

// For more rows than one tile has, a block is first unpacked into the L1 cache.
template <Packing P>
EDGESPEC_INLINE void multiply_block(const uint8_t* block, const Scales& scales,
                                    const ActivationBlock* input, int rows, float* out) {
  const FromPanel<P> source{block};
  if (rows <= kTileRows) return multiply_up_to<P, kTileRows>(source, scales, input, rows, out);
  __m256i levels[kPanel / kTileChannels][kSteps][2];
  EDGESPEC_ROLLED
  for (int tile = 0; tile < kPanel / kTileChannels; ++tile) {
    EDGESPEC_UNROLL
    for (int i = 0; i < 2 * kSteps; ++i)
      levels[tile][i / 2][i % 2] = source.at(tile * kTileChannels, i / 2, i % 2);
  }
  multiply_cached<first_alike(kGrid<P>)>({levels}, scales, input, rows, out);
}

}  // namespace
}  // namespace edgespec
