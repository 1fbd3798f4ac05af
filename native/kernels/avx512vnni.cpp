#include "lanes_avx512.h"
// This builds on the lanes.
#include "sweep.h"

namespace edgespec {
namespace {

constexpr int kDotRegisters = kSumRegisters;

EDGESPEC_INLINE Words dot_bytes(Words sum, Words a, Words b) {
  return Words(_mm512_dpbusd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}

// One group of a block, for the panel's two halves.
template <Packing P> struct Unpacked {
  __m512i levels[2][kGrid<P>.group / 4];
  Lanes scales[2], offsets[2];
  Lanes excess[2];  // -kRounder * scales, which is exact
};

template <Packing P, int Rows>
EDGESPEC_INLINE void multiply_rows(const Unpacked<P>& weights, int group, const ActivationBlock* input,
                                   float* out) {
  constexpr Grid grid = kGrid<P>;
  __m512i sums[Rows][2];
  EDGESPEC_UNROLL
  for (int r = 0; r < Rows; ++r)
    sums[r][0] = sums[r][1] = _mm512_set1_epi32(input[r].starts[start_of(grid.zero, group)]);
  EDGESPEC_UNROLL
  for (int i = 0; i < grid.group / 4; ++i) {
    EDGESPEC_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const __m512i x = _mm512_set1_epi32(read_as<int32_t>(input[r].values + group * grid.group + 4 * i));
      sums[r][0] = _mm512_dpbusd_epi32(sums[r][0], weights.levels[0][i], x);
      sums[r][1] = _mm512_dpbusd_epi32(sums[r][1], weights.levels[1][i], x);
    }
  }
  EDGESPEC_UNROLL
  for (int r = 0; r < Rows; ++r) {
    EDGESPEC_UNROLL
    for (int side = 0; side < 2; ++side) {
      float* at = out + r * kPanel + side * kLanes;
      const Lanes sum = _mm512_castsi512_ps(sums[r][side]);
      const Lanes scaled = fused(sum, weights.scales[side], weights.excess[side]);
      Lanes total = fused(scaled, splat(input[r].scale), load(at));
      if constexpr (grid.offsets) total = fused(weights.offsets[side], splat(input[r].sum), total);
      store(at, total);
    }
  }
}

template <Packing P>
EDGESPEC_INLINE void multiply_group(const uint8_t* block, int group, const Scales& scales,
                                    const ActivationBlock* input, int rows, float* out) {
  constexpr int kGroupSteps = kGrid<P>.group / 4;
  Unpacked<P> weights;
  EDGESPEC_UNROLL
  for (int side = 0; side < 2; ++side) {
    weights.scales[side] = load(scales.scale[group] + side * kLanes);
    weights.excess[side] = weights.scales[side] * splat(-kRounder);
    if constexpr (kGrid<P>.offsets) weights.offsets[side] = load(scales.offset + side * kLanes);
    EDGESPEC_UNROLL
    for (int i = 0; i < kGroupSteps; ++i)
      weights.levels[side][i] = __m512i(levels_at<P>(block, side * kLanes, group * kGroupSteps + i));
  }
  for (; rows >= 4; rows -= 4, input += 4, out += 4 * kPanel)
    multiply_rows<P, 4>(weights, group, input, out);
  switch (rows) {
    case 1: return multiply_rows<P, 1>(weights, group, input, out);
    case 2: return multiply_rows<P, 2>(weights, group, input, out);
    case 3: return multiply_rows<P, 3>(weights, group, input, out);
  }
}

template <Packing P>
EDGESPEC_INLINE void multiply_block(const uint8_t* block, const Scales& scales,
                                    const ActivationBlock* input, int rows, float* out) {
  multiply_group<P>(block, 0, scales, input, rows, out);
  if constexpr (kGrid<P>.group < kBlock) multiply_group<P>(block, 1, scales, input, rows, out);
}

template <Packing P> void multiply_integers(const Product& job) { sweep<P, multiply_block<P>>(job); }

}  // namespace
}  // namespace edgespec

#include "kernel_set.h"

namespace edgespec {
extern const Kernels kAvx512Vnni = kernel_set("avx512vnni");
}
