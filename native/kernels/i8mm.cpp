// Arm's matrix instruction multiplies two rows by two channels, over eight inputs.
//
// Its results lie as [row][channel], and totals keep that order until the panel ends. The eight
// inputs are two quads with one between them, as that is how a nibble's inputs are packed.
#include "product_neon.h"
// This builds on the product.
#include "kernel_set.h"

namespace edgespec {
namespace {

constexpr int kMaxPairs = kPage / 2;  // a pass has at most a page of rows
constexpr int kChannelPairs = kPanel / 2;

struct RowPair {
  int8x16_t values[4];
  int32x4_t start;
  Lanes scales;
};

template <int Bits>
EDGESPEC_INLINE void pair_rows(const ActivationBlock& a, const ActivationBlock& b, RowPair& pair) {
  EDGESPEC_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int32x4_t first = vreinterpretq_s32_s8(vld1q_s8(a.values + 16 * half));
    const int32x4_t second = vreinterpretq_s32_s8(vld1q_s8(b.values + 16 * half));
    pair.values[2 * half] = vreinterpretq_s8_s32(vuzp1q_s32(first, second));
    pair.values[2 * half + 1] = vreinterpretq_s8_s32(vuzp2q_s32(first, second));
  }
  pair.start = vcombine_s32(vdup_n_s32(sum_start<Bits>(a)), vdup_n_s32(sum_start<Bits>(b)));
  pair.scales = vcombine_f32(vdup_n_f32(a.scale), vdup_n_f32(b.scale));
}

// Two lines' quads side by side, for an even channel and the next.
template <int Bits>
EDGESPEC_INLINE uint8x16_t zip_lines(const uint8_t* block, int channel, int first, int second) {
  const uint32x4_t a = vreinterpretq_u32_u8(load_line<Bits>(block, channel & ~3, first));
  const uint32x4_t b = vreinterpretq_u32_u8(load_line<Bits>(block, channel & ~3, second));
  return vreinterpretq_u8_u32(channel & 2 ? vzip2q_u32(a, b) : vzip1q_u32(a, b));
}

template <int Bits>
EDGESPEC_INLINE void pair_channels(const uint8_t* block, int channel, int8x16_t* weights) {
  EDGESPEC_UNROLL
  for (int i = 0; i < 4; i += 2) {
    if constexpr (Bits == 8) {
      weights[i] = signed_bytes(zip_lines<8>(block, channel, 2 * i, 2 * i + 2));
      weights[i + 1] = signed_bytes(zip_lines<8>(block, channel, 2 * i + 1, 2 * i + 3));
    } else {
      const uint8x16_t both = zip_lines<4>(block, channel, i, i + 1);
      weights[i] = low_nibbles(both);
      weights[i + 1] = high_nibbles(both);
    }
  }
}

template <int Bits>
EDGESPEC_INLINE void multiply_block_in_pairs(const uint8_t* block, const ActivationBlock* input,
                                             int rows, Lanes (*totals)[kChannelPairs]) {
  const int count = divide_up(rows, 2);
  RowPair pairs[kMaxPairs];
  // An odd row is paired with itself, which costs less than unpacking the weights again for it.
  for (int p = 0; p < count; ++p)
    pair_rows<Bits>(input[2 * p], input[least(2 * p + 1, rows - 1)], pairs[p]);
  EDGESPEC_UNROLL
  for (int channel = 0; channel < kPanel; channel += 8) {
    int8x16_t weights[4][4];  // [two channels][eight inputs]
    Lanes scales[4];
    EDGESPEC_UNROLL
    for (int part = 0; part < 4; ++part) {
      pair_channels<Bits>(block, channel + 2 * part, weights[part]);
      const Lanes four = load_half(block + 2 * (channel + part / 2 * kLanes));
      const float32x2_t two = part % 2 ? vget_high_f32(four) : vget_low_f32(four);
      scales[part] = vcombine_f32(two, two);
    }
    for (int p = 0; p < count; ++p) {
      const RowPair& pair = pairs[p];
      EDGESPEC_UNROLL
      for (int part = 0; part < 4; ++part) {
        int32x4_t sum = pair.start;
        EDGESPEC_UNROLL
        for (int i = 0; i < 4; ++i) sum = vmmlaq_s32(sum, pair.values[i], weights[part][i]);
        Lanes& total = totals[p][channel / 2 + part];
        total = fused(sum_value(sum) * scales[part], pair.scales, total);
      }
    }
  }
}

template <int Bits> void multiply_pairs(const Product& job) {
  const int rows = job.rows;
  Lanes totals[kMaxPairs][kChannelPairs];
  std::memset(totals, 0, sizeof totals[0] * divide_up(rows, 2));
  const uint8_t* block = job.panel;
  const ActivationBlock* input = job.quantized;
  for (int b = job.blocks; b > 0; --b, block += block_bytes(Bits), input += rows) {
    prefetch<block_bytes(Bits)>(block);
    multiply_block_in_pairs<Bits>(block, input, rows, totals);
  }
  for (int row = 0; row < rows; ++row) {
    const float* from = reinterpret_cast<const float*>(totals[row / 2]) + row % 2 * 2;
    for (int i = 0; i < kChannelPairs; ++i)
      std::memcpy(job.out + row * kPanel + 2 * i, from + kLanes * i, 2 * sizeof(float));
  }
}

void multiply_any(const Product& job) {
  if (job.bits == 16 || job.rows == 1) return multiply(job);
  return job.bits == 4 ? multiply_pairs<4>(job) : multiply_pairs<8>(job);
}

constexpr Kernels with_pairs(Kernels set) {
  set.multiply = multiply_any;
  return set;
}

}  // namespace

extern const Kernels kI8mm = with_pairs(kernel_set("i8mm"));

}  // namespace edgespec
