#include "lanes_avx2.h"
// This builds on the lanes.
#include "sweep.h"

namespace edgespec {
namespace {

constexpr int kDotRegisters = kSumRegisters;

EDGESPEC_INLINE Words dot_bytes(Words sum, Words a, Words b) {
  return Words(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(a), __m256i(b)));
}

template <Packing P> struct Dot {
  EDGESPEC_INLINE __m256i start(const ActivationBlock& input, int group) {
    return broadcast(input.starts + start_of(kGrid<P>.zero, group));
  }
  EDGESPEC_INLINE __m256i add(__m256i sum, __m256i levels, __m256i x) {
    return _mm256_dpbusd_avx_epi32(sum, levels, x);
  }
  EDGESPEC_INLINE Lanes value(__m256i sum) { return _mm256_castsi256_ps(sum) - splat(kRounder); }
};

}  // namespace
}  // namespace edgespec

#include "product_256.h"

namespace edgespec {
namespace {

template <Packing P> void multiply_integers(const Product& job) { sweep<P, multiply_block<P>>(job); }

}  // namespace
}  // namespace edgespec

#include "kernel_set.h"

namespace edgespec {
extern const Kernels kAvxVnni = kernel_set("avxvnni");
}
