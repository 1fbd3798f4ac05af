// AVX2 has no dot product, so a channel's sum is kept as two 16-bit halves, and widened once a group.
// On the way they may wrap: centred on their zero, every type's halves end within 16 bits.
#include "lanes_avx2.h"
// These build on the lanes.
#include "activations.h"
#include "unpack.h"
// And this on those.
#include "product_winograd.h"

namespace edgespec {
namespace {

struct NarrowStarts {
  EDGESPEC_INLINE void set(ActivationBlock& block, const Lanes* sums) {
    int first[2], second[2];  // of the first two inputs of each step, and of the other two
    for (int half : {0, 1}) {
      const Lanes steps = sums[half] + swapped<4>(sums[half]), pairs = steps + swapped<1>(steps);
      first[half] = int(pairs[0]), second[half] = int(pairs[2]);
    }
    const auto start = [](int zero, int a, int b) {
      return int32_t(uint16_t(-zero * a) | uint32_t(-zero * b) << 16);
    };
    for (int zero : {8, 16})
      block.starts[start_of(zero, 0)] = start(zero, first[0] + first[1], second[0] + second[1]);
    for (int half : {0, 1}) block.starts[start_of(32, half)] = start(32, first[half], second[half]);
    block.starts[start_of(128, 0)] =
        -128 * (first[0] + first[1] + second[0] + second[1]) - own_products(block);
  }
};

template <Packing P> struct Dot {
  static constexpr bool kSplits = kGrid<P>.zero == 128;  // whole bytes would saturate a pair's sum
  static constexpr int kZero = kSplits ? 8 : kGrid<P>.zero;

  EDGESPEC_INLINE void start(const ActivationBlock& input, int group, __m256i* sums) {
    sums[1] = kZero ? broadcast(input.starts + start_of(kZero, group)) : _mm256_setzero_si256();
    sums[0] = kSplits ? _mm256_setzero_si256() : sums[1];
  }
  EDGESPEC_INLINE __m256i add(__m256i sum, __m256i levels, __m256i x) {
    using Shorts = uint16_t __attribute__((vector_size(32)));
    return __m256i(Shorts(sum) + Shorts(_mm256_maddubs_epi16(levels, x)));
  }
  EDGESPEC_INLINE Lanes value(const __m256i* sums, int side) {
    const auto widened = Words(_mm256_madd_epi16(sums[side], _mm256_set1_epi16(1)));
    if constexpr (!kSplits) return to_lanes(widened);
    return to_lanes(widened + Words(_mm256_madd_epi16(sums[1], _mm256_set1_epi16(16))));
  }
  EDGESPEC_INLINE void multiply_many(const uint8_t* block, const Scales& scales,
                                     const ActivationBlock* input, int rows, float* out) {
    WidenedBlock widened;
    widen_block<P>(block, widened);
    multiply_widened(widened, scales, input, rows, out);
  }
};

}  // namespace
}  // namespace edgespec

#include "product_256.h"
// This builds on the product.
#include "kernel_set.h"

namespace edgespec {
extern const Kernels kAvx2 = kernel_set<NarrowStarts>("avx2");
}
