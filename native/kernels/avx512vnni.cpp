#include "lanes_avx512.h"

namespace edgespec {
namespace {

struct Unpacked {
  __m512i weights[2][8];  // [tile][four inputs]
  Lanes scales[2];
  Lanes excess[2];  // -kRounder * scales, which is exact
};

template <int Bits, int Rows>
EDGESPEC_INLINE void multiply_rows(const Unpacked& block, const ActivationBlock* input,
                                   float* out) {
  __m512i sums[Rows][2];
  EDGESPEC_UNROLL
  for (int r = 0; r < Rows; ++r)
    sums[r][0] = sums[r][1] = _mm512_set1_epi32(unsigned_start<Bits>(input[r]));
  EDGESPEC_UNROLL
  for (int i = 0; i < 8; ++i) {
    EDGESPEC_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const __m512i x = _mm512_set1_epi32(read_as<int32_t>(input[r].values + 4 * i));
      sums[r][0] = _mm512_dpbusd_epi32(sums[r][0], block.weights[0][i], x);
      sums[r][1] = _mm512_dpbusd_epi32(sums[r][1], block.weights[1][i], x);
    }
  }
  EDGESPEC_UNROLL
  for (int r = 0; r < Rows; ++r) {
    EDGESPEC_UNROLL
    for (int tile = 0; tile < 2; ++tile) {
      float* total = out + r * kPanel + tile * kLanes;
      const Lanes sum = _mm512_castsi512_ps(sums[r][tile]);
      const Lanes scaled = fused(sum, block.scales[tile], block.excess[tile]);
      store(total, fused(scaled, splat(input[r].scale), load(total)));
    }
  }
}

template <int Bits>
EDGESPEC_INLINE void multiply_block(const uint8_t* packed, const ActivationBlock* input, int rows,
                                    float* out) {
  Unpacked block;
  EDGESPEC_UNROLL
  for (int tile = 0; tile < 2; ++tile) {
    block.scales[tile] = load_half(packed + tile * 2 * kLanes);
    block.excess[tile] = block.scales[tile] * splat(-kRounder);
    EDGESPEC_UNROLL
    for (int i = 0; i < Bits; ++i) {
      const __m512i line = _mm512_load_si512(packed + kScaleBytes + (tile * Bits + i) * kLine);
      if constexpr (Bits == 8) {
        block.weights[tile][i] = line;
      } else {
        const __m512i nibble = _mm512_set1_epi8(15);
        block.weights[tile][2 * i] = _mm512_and_si512(line, nibble);
        block.weights[tile][2 * i + 1] = _mm512_and_si512(_mm512_srli_epi32(line, 4), nibble);
      }
    }
  }
  int row = 0;
  for (; row + 4 <= rows; row += 4) multiply_rows<Bits, 4>(block, input + row, out + row * kPanel);
  input += row, out += row * kPanel;
  switch (rows % 4) {
    case 1: return multiply_rows<Bits, 1>(block, input, out);
    case 2: return multiply_rows<Bits, 2>(block, input, out);
    case 3: return multiply_rows<Bits, 3>(block, input, out);
  }
}

}  // namespace
}  // namespace edgespec

#include "kernel_set.h"

namespace edgespec {
extern const Kernels kAvx512Vnni = kernel_set("avx512vnni");
}
