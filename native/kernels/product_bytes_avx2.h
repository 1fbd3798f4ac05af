// AVX2's products for levels that fill a byte, whose pairs would saturate a 16-bit sum.
//
// A few rows split their inputs into nibbles, which takes twice the multiplications. More rows are
// widened to 16 bits, and go through Winograd's inner product (1968), which needs half of those:
//   w0 x0 + w1 x1 = (w0 + x1) (w1 + x0) - w0 w1 - x0 x1,
// where w0 w1 serves every row, and x0 x1 every channel. Both ways are exact.
#pragma once

namespace edgespec {
namespace {

// Adds two products of bytes to each 16-bit sum, which may wrap.
EDGESPEC_INLINE __m256i add_pairs(__m256i sum, __m256i levels, __m256i x) {
  using Shorts = uint16_t __attribute__((vector_size(32)));
  return __m256i(Shorts(sum) + Shorts(_mm256_maddubs_epi16(levels, x)));
}

// Where this file's starts lie. The first is for split inputs, and no other product uses it.
constexpr int kSplitStart = start_of(0, 0), kWidenedStart = start_of(128, 0);

// The low nibbles' sums fill 16 unsigned bits, so each half starts this far below zero.
constexpr int kLowBias = 1 << 15;

constexpr int kSplitRows = 6;

struct Nibbles {
  Words parts[2];  // low and unsigned, then high and signed
};

EDGESPEC_INLINE void split_inputs(const ActivationBlock* input, int rows, Nibbles* out) {
  for (int r = 0; r < rows; ++r) {
    const Words x = load_words(reinterpret_cast<const uint8_t*>(input[r].values));
    const auto high = __m256i(high_nibbles(x) ^ 8 * kEachByte);
    out[r] = {{x & 15 * kEachByte, Words(_mm256_sub_epi8(high, _mm256_set1_epi8(8)))}};
  }
}

template <Packing P, int Rows>
EDGESPEC_INLINE void multiply_split_rows(const uint8_t* block, const Scales& scales,
                                         const ActivationBlock* input, const Nibbles* nibbles,
                                         float* out) {
  constexpr int kParts = Rows == 1 ? 4 : 2;
  EDGESPEC_ROLLED
  for (int channel = 0; channel < kPanel; channel += kParts * kLanes) {
    __asm__ volatile("" : : "r"(nibbles) : "memory");  // or loads are shared, through the stack
    __m256i sums[Rows][kParts][2];
    EDGESPEC_UNROLL
    for (int i = 0; i < Rows * kParts; ++i) {
      sums[i / kParts][i % kParts][0] = _mm256_set1_epi16(-kLowBias);
      sums[i / kParts][i % kParts][1] = _mm256_setzero_si256();
    }
    EDGESPEC_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      __m256i levels[kParts];
      EDGESPEC_UNROLL
      for (int part = 0; part < kParts; ++part)
        levels[part] = __m256i(levels_at<P>(block, channel + part * kLanes, step));
      EDGESPEC_UNROLL
      for (int i = 0; i < 2 * Rows; ++i) {
        const __m256i x = broadcast(reinterpret_cast<const char*>(nibbles[i / 2].parts + i % 2) + 4 * step);
        EDGESPEC_UNROLL
        for (int part = 0; part < kParts; ++part) {
          __m256i& sum = sums[i / 2][part][i % 2];
          sum = add_pairs(sum, levels[part], x);
          keep_in_register(sum);
        }
      }
    }
    EDGESPEC_UNROLL
    for (int i = 0; i < Rows * kParts; ++i) {
      const int r = i / kParts, at = channel + i % kParts * kLanes;
      const Words sum = Words(_mm256_madd_epi16(sums[r][i % kParts][0], _mm256_set1_epi16(1))) +
                        Words(_mm256_madd_epi16(sums[r][i % kParts][1], _mm256_set1_epi16(16))) +
                        Words(broadcast(input[r].starts + kSplitStart));
      float* total = out + r * kPanel + at;
      store(total, fused(to_lanes(sum) * load(scales.scale[0] + at), splat(input[r].scale), load(total)));
    }
  }
}

// Inputs are split a block ahead, so that no product waits for them.
template <Packing P> __attribute__((noinline)) void multiply_split(const Product& job) {
  Nibbles buffers[2][kSplitRows], *ready = buffers[0], *ahead = buffers[1];
  const ActivationBlock* last = job.quantized + (job.blocks - 1) * job.rows;
  split_inputs(job.quantized, job.rows, ahead);
  each_block<P>(job, [&](const uint8_t* block, const Scales& scales, const ActivationBlock* input,
                         int rows, float* out) __attribute__((always_inline)) {
    Nibbles* x = ahead;
    ahead = ready, ready = x;
    if (input < last) split_inputs(input + rows, rows, ahead);
    if (rows == 1) return multiply_split_rows<P, 1>(block, scales, input, x, out);
    for (; rows > 2 && rows != 4; rows -= 3, input += 3, x += 3, out += 3 * kPanel)
      multiply_split_rows<P, 3>(block, scales, input, x, out);
    for (; rows > 0; rows -= 2, input += 2, x += 2, out += 2 * kPanel)
      multiply_split_rows<P, 2>(block, scales, input, x, out);
  });
}

// The even and the odd of a register's bytes, each in 16 bits.
struct Widened {
  __m256i even, odd;
};

EDGESPEC_INLINE Widened widen_inputs(const ActivationBlock& input) {
  const auto x = __m256i(load_words(reinterpret_cast<const uint8_t*>(input.values)));
  return {_mm256_srai_epi16(_mm256_slli_epi16(x, 8), 8), _mm256_srai_epi16(x, 8)};
}

// The sum of the x0 x1.
EDGESPEC_INLINE int32_t own_products(const ActivationBlock& input) {
  const Widened x = widen_inputs(input);
  return int32_t(lane_sum(to_lanes(Words(_mm256_madd_epi16(x.even, x.odd)))));
}

struct WidenedBlock {
  Widened levels[kPanel / kLanes][kSteps];
  __m256i own_products[kPanel / kLanes];
};

template <int Rows>
EDGESPEC_INLINE void multiply_widened_rows(const WidenedBlock& block, const Scales& scales,
                                           const ActivationBlock* input, float* out) {
  Widened inputs[Rows];
  EDGESPEC_UNROLL
  for (int r = 0; r < Rows; ++r) inputs[r] = widen_inputs(input[r]);
  EDGESPEC_ROLLED
  for (int part = 0; part < kPanel / kLanes; part += 2) {
    __asm__ volatile("" : : "r"(inputs) : "memory");  // so that they are broadcast from memory
    __m256i sums[Rows][2];
    EDGESPEC_UNROLL
    for (int i = 0; i < 2 * Rows; ++i)
      sums[i / 2][i % 2] = _mm256_sub_epi32(broadcast(input[i / 2].starts + kWidenedStart),
                                            block.own_products[part + i % 2]);
    EDGESPEC_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const Widened levels[2] = {block.levels[part][step], block.levels[part + 1][step]};
      EDGESPEC_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const __m256i even = broadcast(reinterpret_cast<const char*>(&inputs[r].even) + 4 * step);
        const __m256i odd = broadcast(reinterpret_cast<const char*>(&inputs[r].odd) + 4 * step);
        EDGESPEC_UNROLL
        for (int side = 0; side < 2; ++side) {
          const __m256i products = _mm256_madd_epi16(_mm256_add_epi16(levels[side].even, odd),
                                                     _mm256_add_epi16(levels[side].odd, even));
          sums[r][side] = _mm256_add_epi32(sums[r][side], products);
          keep_in_register(sums[r][side]);
        }
      }
    }
    EDGESPEC_UNROLL
    for (int i = 0; i < 2 * Rows; ++i) {
      const int channel = (part + i % 2) * kLanes;
      float* total = out + i / 2 * kPanel + channel;
      const Lanes sum = to_lanes(Words(sums[i / 2][i % 2])) * load(scales.scale[0] + channel);
      store(total, fused(sum, splat(input[i / 2].scale), load(total)));
    }
  }
}

__attribute__((noinline)) void multiply_widened(const WidenedBlock& block, const Scales& scales,
                                                const ActivationBlock* input, int rows, float* out) {
  for (; rows >= 4; rows -= 4, input += 4, out += 4 * kPanel)
    multiply_widened_rows<4>(block, scales, input, out);
  switch (rows) {
    case 1: return multiply_widened_rows<1>(block, scales, input, out);
    case 2: return multiply_widened_rows<2>(block, scales, input, out);
    case 3: return multiply_widened_rows<3>(block, scales, input, out);
  }
}

template <Packing P>
EDGESPEC_INLINE void widen_and_multiply(const uint8_t* block, const Scales& scales,
                                        const ActivationBlock* input, int rows, float* out) {
  WidenedBlock widened;
  EDGESPEC_ROLLED
  for (int part = 0; part < kPanel / kLanes; ++part) {
    __m256i own = _mm256_setzero_si256();
    EDGESPEC_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const Words levels = levels_at<P>(block, part * kLanes, step);
      const Widened wide{__m256i(levels & 0x00ff00ffu), _mm256_srli_epi16(__m256i(levels), 8)};
      widened.levels[part][step] = wide;
      own = _mm256_add_epi32(own, _mm256_madd_epi16(wide.even, wide.odd));
    }
    widened.own_products[part] = own;
  }
  multiply_widened(widened, scales, input, rows, out);
}

}  // namespace
}  // namespace edgespec
