// The integer product on 256-bit registers: a tile of 16 channels by a few rows at a time, so that
// each broadcast of inputs serves two registers and each unpacked weight serves every row.
//
// The including file defines `Dot<Bits>`, whose `start`, `add` (of unsigned weights times four
// inputs) and `finish` give each channel's exact integer sum, from kSumOrigin.
#pragma once

namespace edgespec {
namespace {

constexpr int kTileRows = 6;  // their twelve sums leave four registers to work in

// Stops the compiler from regrouping the additions, which spills the sums to memory.
EDGESPEC_INLINE void keep_in_register([[maybe_unused]] __m256i& x) {
#ifndef EDGESPEC_EMULATE_X86
  __asm__ volatile("" : "+x"(x));
#endif
}

// The weights of inputs 4 * step to 4 * step + 3, for eight channels.
template <int Bits> EDGESPEC_INLINE __m256i weights_at(const uint8_t* lines, int step) {
  const auto* line = reinterpret_cast<const __m256i*>(lines + step * Bits / 8 * kLine);
  const __m256i bytes = _mm256_load_si256(line);
  if constexpr (Bits == 8) return bytes;
  return _mm256_and_si256(step % 2 ? _mm256_srli_epi16(bytes, 4) : bytes, _mm256_set1_epi8(15));
}

template <int Bits, int Rows>
EDGESPEC_INLINE void multiply_tile(const uint8_t* lines, const uint8_t* scales,
                                   const ActivationBlock* input, float* out) {
  __asm__ volatile("" ::: "memory");  // or loads are shared between tiles, through the stack
  __m256i sums[Rows][2];
  EDGESPEC_UNROLL
  for (int r = 0; r < Rows; ++r) sums[r][0] = sums[r][1] = Dot<Bits>::start(input[r]);
  EDGESPEC_UNROLL
  for (int step = 0; step < 8; ++step) {
    const __m256i weights[2] = {weights_at<Bits>(lines, step),
                                weights_at<Bits>(lines + sizeof(__m256i), step)};
    EDGESPEC_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const __m256i x = _mm256_set1_epi32(read_as<int32_t>(input[r].values + 4 * step));
      EDGESPEC_UNROLL
      for (int half = 0; half < 2; ++half) {
        sums[r][half] = Dot<Bits>::add(sums[r][half], weights[half], x);
        keep_in_register(sums[r][half]);
      }
    }
  }
  const Lanes weight_scales[2] = {load_half(scales), load_half(scales + 2 * kLanes)};
  EDGESPEC_UNROLL
  for (int r = 0; r < Rows; ++r) {
    const Lanes input_scale = splat(input[r].scale);
    const __m256i whole[2] = {Dot<Bits>::finish(sums[r][0], input[r]),
                              Dot<Bits>::finish(sums[r][1], input[r])};
    EDGESPEC_UNROLL
    for (int half = 0; half < 2; ++half) {
      float* total = out + r * kPanel + half * kLanes;
      const Lanes sum = _mm256_castsi256_ps(whole[half]) - splat(kRounder);
      store(total, fused(sum * weight_scales[half], input_scale, load(total)));
    }
  }
}

template <int Bits, int Rows>
EDGESPEC_INLINE void multiply_rows(const uint8_t* block, const ActivationBlock* input, float* out) {
  multiply_tile<Bits, Rows>(block + kScaleBytes, block, input, out);
  multiply_tile<Bits, Rows>(block + kScaleBytes + Bits * kLine, block + 32, input, out + 16);
}

template <int Bits>
EDGESPEC_INLINE void multiply_block(const uint8_t* block, const ActivationBlock* input, int rows,
                                    float* out) {
  if (rows == 1) return multiply_rows<Bits, 1>(block, input, out);
  for (; rows >= kTileRows; rows -= kTileRows, input += kTileRows, out += kTileRows * kPanel)
    multiply_rows<Bits, kTileRows>(block, input, out);
  switch (rows) {
    case 1: return multiply_rows<Bits, 1>(block, input, out);
    case 2: return multiply_rows<Bits, 2>(block, input, out);
    case 3: return multiply_rows<Bits, 3>(block, input, out);
    case 4: return multiply_rows<Bits, 4>(block, input, out);
    case 5: return multiply_rows<Bits, 5>(block, input, out);
  }
}

}  // namespace
}  // namespace edgespec
