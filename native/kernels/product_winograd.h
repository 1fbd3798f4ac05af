// AVX2's product for levels that fill a byte, whose pairs would saturate a 16-bit sum.
//
// Widened, they would take twice the multiplications. Winograd's inner product (1968) halves those:
//   w0 x0 + w1 x1 = (w0 + x1) (w1 + x0) - w0 w1 - x0 x1,
// where w0 w1 serves every row, and x0 x1 every channel. It is exact.
#pragma once

namespace edgespec {
namespace {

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
      sums[i / 2][i % 2] = _mm256_sub_epi32(broadcast(input[i / 2].starts + start_of(128, 0)),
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

template <Packing P> EDGESPEC_INLINE void widen_block(const uint8_t* block, WidenedBlock& out) {
  EDGESPEC_ROLLED
  for (int part = 0; part < kPanel / kLanes; ++part) {
    __m256i own = _mm256_setzero_si256();
    EDGESPEC_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const Words levels = levels_at<P>(block, part * kLanes, step);
      const Widened wide{__m256i(levels & 0x00ff00ffu), _mm256_srli_epi16(__m256i(levels), 8)};
      out.levels[part][step] = wide;
      own = _mm256_add_epi32(own, _mm256_madd_epi16(wide.even, wide.odd));
    }
    out.own_products[part] = own;
  }
}

}  // namespace
}  // namespace edgespec
