// The integer product on 256-bit registers, eight channels at a time.
//
// The including file defines `Dot<Bits>`: it takes a block's eight registers of unsigned weights,
// and `sum(input)` gives each channel's exact integer sum.
#pragma once

namespace edgespec {
namespace {

template <int Bits>
EDGESPEC_INLINE void multiply_block(const uint8_t* block, const ActivationBlock* input, int rows,
                                    float* out) {
  for (int channel = 0; channel < kPanel; channel += kLanes) {
    const uint8_t* lines = block + kScaleBytes + channel / 16 * Bits * kLine + channel % 16 * 4;
    Dot<Bits> dot;
    EDGESPEC_UNROLL
    for (int i = 0; i < Bits; ++i) {
      const __m256i line = _mm256_load_si256(reinterpret_cast<const __m256i*>(lines + i * kLine));
      if constexpr (Bits == 8) {
        dot.weights[i] = line;
      } else {
        dot.weights[2 * i] = _mm256_and_si256(line, _mm256_set1_epi8(15));
        dot.weights[2 * i + 1] = _mm256_and_si256(_mm256_srli_epi16(line, 4), _mm256_set1_epi8(15));
      }
    }
    const Lanes scales = load_half(block + 2 * channel);
    for (int row = 0; row < rows; ++row) {
      float* total = out + row * kPanel + channel;
      const Lanes sum = _mm256_cvtepi32_ps(dot.sum(input[row]));
      store(total, fused(sum, scales * splat(input[row].scale), load(total)));
    }
  }
}

}  // namespace
}  // namespace edgespec
