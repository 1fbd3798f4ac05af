#include "lanes_avx2.h"

namespace edgespec {
namespace {

template <int Bits> struct Dot {
  EDGESPEC_INLINE __m256i start(const ActivationBlock&) { return _mm256_setzero_si256(); }

  EDGESPEC_INLINE __m256i add(__m256i sum, __m256i weights, __m256i x) {
    // At 4 bits a block's products fit 16 bits, so they are widened once.
    if constexpr (Bits == 4) return _mm256_add_epi16(sum, _mm256_maddubs_epi16(weights, x));
    // Unsigned weights would saturate 16 bits; magnitudes up to 128 do not.
    const __m256i w = _mm256_xor_si256(weights, _mm256_set1_epi8(-128));
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w));
    return _mm256_add_epi32(sum, widened(pairs));
  }

  EDGESPEC_INLINE __m256i finish(__m256i sum, const ActivationBlock& input) {
    if constexpr (Bits == 8) return _mm256_add_epi32(sum, _mm256_set1_epi32(kSumOrigin));
    return _mm256_add_epi32(widened(sum), _mm256_set1_epi32(input.start));
  }

  EDGESPEC_INLINE __m256i widened(__m256i x) { return _mm256_madd_epi16(x, _mm256_set1_epi16(1)); }
};

}  // namespace
}  // namespace edgespec

#include "product_256.h"
// This builds on the product.
#include "kernel_set.h"

namespace edgespec {
extern const Kernels kAvx2 = kernel_set("avx2");
}
