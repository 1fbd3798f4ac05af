#include "lanes_avx2.h"

namespace edgespec {
namespace {

template <int Bits> struct Dot {
  EDGESPEC_INLINE __m256i start(const ActivationBlock& input) {
    return _mm256_set1_epi32(unsigned_start<Bits>(input));
  }
  EDGESPEC_INLINE __m256i add(__m256i sum, __m256i weights, __m256i x) {
    return _mm256_dpbusd_avx_epi32(sum, weights, x);
  }
  EDGESPEC_INLINE __m256i finish(__m256i sum, const ActivationBlock&) { return sum; }
};

}  // namespace
}  // namespace edgespec

#include "product_256.h"
// This builds on the product.
#include "kernel_set.h"

namespace edgespec {
extern const Kernels kAvxVnni = kernel_set("avxvnni");
}
