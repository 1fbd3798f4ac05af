#include "lanes_avx2.h"

namespace edgespec {
namespace {

template <int Bits> struct Dot {
  __m256i weights[8];

  __attribute__((always_inline)) __m256i sum(const ActivationBlock& input) const {
    const __m256i ones = _mm256_set1_epi16(1);
    __m256i total = _mm256_setzero_si256();
    EDGESPEC_UNROLL
    for (int i = 0; i < 8; ++i) {
      const __m256i x = _mm256_set1_epi32(read_as<int32_t>(input.values + 4 * i));
      if constexpr (Bits == 4) {
        // All eight products fit 16 bits, so they are widened once.
        total = _mm256_add_epi16(total, _mm256_maddubs_epi16(weights[i], x));
      } else {
        // Unsigned weights would saturate 16 bits; magnitudes up to 128 do not.
        const __m256i w = _mm256_xor_si256(weights[i], _mm256_set1_epi8(-128));
        const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w));
        total = _mm256_add_epi32(total, _mm256_madd_epi16(pairs, ones));
      }
    }
    if constexpr (Bits == 8) return total;
    return _mm256_add_epi32(_mm256_madd_epi16(total, ones), _mm256_set1_epi32(input.offset));
  }
};

}  // namespace
}  // namespace edgespec

#include "product_256.h"
// This builds on the product.
#include "kernel_set.h"

namespace edgespec {
extern const Kernels kAvx2 = kernel_set("avx2");
}
