#include "lanes_avx2.h"

namespace edgespec {
namespace {

template <int Bits> struct Dot {
  __m256i weights[8];

  __attribute__((always_inline)) __m256i sum(const ActivationBlock& input) const {
    // Two chains halve the wait for each product's result.
    __m256i totals[2] = {_mm256_slli_epi32(_mm256_set1_epi32(input.offset), Bits - 4),
                         _mm256_setzero_si256()};
    EDGESPEC_UNROLL
    for (int i = 0; i < 8; ++i) {
      const __m256i x = _mm256_set1_epi32(read_as<int32_t>(input.values + 4 * i));
      totals[i % 2] = _mm256_dpbusd_avx_epi32(totals[i % 2], weights[i], x);
    }
    return _mm256_add_epi32(totals[0], totals[1]);
  }
};

}  // namespace
}  // namespace edgespec

#include "product_256.h"
// This builds on the product.
#include "kernel_set.h"

namespace edgespec {
extern const Kernels kAvxVnni = kernel_set("avxvnni");
}
