#include "lanes_avx2.h"
// These build on the lanes.
#include "activations.h"
#include "unpack.h"

namespace edgespec {
namespace {

template <Packing P> struct Dot {
  static constexpr bool kSplits = false;

  EDGESPEC_INLINE void start(const ActivationBlock& input, int group, __m256i* sums) {
    sums[0] = sums[1] = broadcast(input.starts + start_of(kGrid<P>.zero, group));
  }
  EDGESPEC_INLINE __m256i add(__m256i sum, __m256i levels, __m256i x) {
    return _mm256_dpbusd_avx_epi32(sum, levels, x);
  }
  EDGESPEC_INLINE Lanes value(const __m256i* sums, int side) {
    return _mm256_castsi256_ps(sums[side]) - splat(kRounder);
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
