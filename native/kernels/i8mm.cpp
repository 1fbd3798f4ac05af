// Arm's matrix instruction multiplies two rows by two channels, over eight inputs.
//
// Its results lie as [row][channel], and totals keep that order until the panel ends.
#include "product_neon.h"

namespace edgespec {
namespace {

constexpr int kMaxPairs = kMaxProductRows / 2;
constexpr int kChannelPairs = kPanel / 2;

struct MatrixPeak {
  static constexpr int kProducts = 8 * kLanes;

  EDGESPEC_INLINE Words add(Words sum, Words a, Words b) {
    return Words(vmmlaq_s32(int32x4_t(sum), int8x16_t(a), int8x16_t(b)));
  }
};

// Copying a sum's start from a register would take the products' own unit. A load does not.
EDGESPEC_INLINE int32x4_t reload(const int32x4_t& start) {
  return *static_cast<const volatile int32x4_t*>(&start);
}

struct RowPair {
  int8x16_t values[4];
  int32x4_t starts[2];
  Lanes scales, sums;
};

EDGESPEC_INLINE Lanes by_row(float a, float b) { return vcombine_f32(vdup_n_f32(a), vdup_n_f32(b)); }
EDGESPEC_INLINE Lanes by_channel(const float* all, int channel) {
  const Lanes four = load(all + (channel & ~3));
  const float32x2_t two = channel & 2 ? vget_high_f32(four) : vget_low_f32(four);
  return vcombine_f32(two, two);
}

template <Packing P>
EDGESPEC_INLINE void pair_rows(const ActivationBlock& a, const ActivationBlock& b, RowPair& pair) {
  EDGESPEC_UNROLL
  for (int i = 0; i < 4; ++i)
    pair.values[i] = vcombine_s8(vld1_s8(a.values + 8 * i), vld1_s8(b.values + 8 * i));
  for (int g = 0; g < kBlock / kGrid<P>.group; ++g)
    pair.starts[g] = vcombine_s32(vdup_n_s32(sum_start<P>(a, g)), vdup_n_s32(sum_start<P>(b, g)));
  pair.scales = by_row(a.scale, b.scale);
  if constexpr (kGrid<P>.offsets) pair.sums = by_row(a.sum, b.sum);
}

template <Packing P>
EDGESPEC_INLINE void multiply_block_in_pairs(const uint8_t* block, const Scales& scales,
                                             const ActivationBlock* input, int rows,
                                             Lanes (*totals)[kChannelPairs]) {
  constexpr int kGroups = kBlock / kGrid<P>.group;
  const int count = divide_up(rows, 2);
  RowPair pairs[kMaxPairs];
  // An odd row is paired with itself, which costs less than unpacking the weights again for it.
  for (int p = 0; p < count; ++p)
    pair_rows<P>(input[2 * p], input[least(2 * p + 1, rows - 1)], pairs[p]);
  EDGESPEC_UNROLL
  for (int channel = 0; channel < kPanel; channel += 8) {
    int8x16_t weights[4][4];  // [two channels][eight inputs]
    Lanes scale[4][kGroups];
    EDGESPEC_UNROLL
    for (int part = 0; part < 4; ++part) {
      EDGESPEC_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int four = channel + part / 2 * kLanes;
        const Words a = signed_levels<P>(block, four, 2 * i), b = signed_levels<P>(block, four, 2 * i + 1);
        weights[part][i] = vreinterpretq_s8_u32(part % 2 ? vzip2q_u32(a, b) : vzip1q_u32(a, b));
      }
      for (int g = 0; g < kGroups; ++g) scale[part][g] = by_channel(scales.scale[g], channel + 2 * part);
    }
    for (int p = 0; p < count; ++p) {
      const RowPair pair = pairs[p];
      EDGESPEC_UNROLL
      for (int part = 0; part < 4; ++part) {
        Lanes& total = totals[p][channel / 2 + part];
        EDGESPEC_UNROLL
        for (int g = 0; g < kGroups; ++g) {
          int32x4_t sum = reload(pairs[p].starts[g]);
          EDGESPEC_UNROLL
          for (int i = 4 * g / kGroups; i < 4 * (g + 1) / kGroups; ++i)
            sum = vmmlaq_s32(sum, pair.values[i], weights[part][i]);
          total = fused(sum_value(sum) * scale[part][g], pair.scales, total);
        }
        if constexpr (kGrid<P>.offsets)
          total = fused(by_channel(scales.offset, channel + 2 * part), pair.sums, total);
      }
    }
  }
}

template <Packing P> __attribute__((noinline)) void multiply_pairs(const Product& job) {
  const int rows = job.rows;
  Lanes totals[kMaxPairs][kChannelPairs];
  std::memset(totals, 0, sizeof totals[0] * divide_up(rows, 2));
  each_block<P>(job, [&](const uint8_t* block, const Scales& scales, const ActivationBlock* input,
                         int, float*) __attribute__((always_inline)) {
    multiply_block_in_pairs<P>(block, scales, input, rows, totals);
  });
  for (int row = 0; row < rows; ++row) {
    const float* from = reinterpret_cast<const float*>(totals[row / 2]) + row % 2 * 2;
    for (int i = 0; i < kChannelPairs; ++i)
      std::memcpy(job.out + row * kPanel + 2 * i, from + kLanes * i, 2 * sizeof(float));
  }
}

template <Packing P> void multiply_integers(const Product& job) {
  job.rows == 1 ? sweep<P, multiply_block<P>>(job) : multiply_pairs<P>(job);
}

}  // namespace
}  // namespace edgespec

#include "kernel_set.h"

namespace edgespec {
extern const Kernels kI8mm = kernel_set<WideStarts, MatrixPeak>("i8mm");
}
