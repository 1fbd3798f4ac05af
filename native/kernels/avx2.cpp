// AVX2 has no dot product, so a channel's sum is kept as two 16-bit halves, and widened once a group.
// On the way they may wrap: centred on their zero, every type's halves end within 16 bits.
#include "lanes_avx2.h"
// This builds on the lanes.
#include "sweep.h"
// And this on that.
#include "product_bytes_avx2.h"

namespace edgespec {
namespace {

constexpr int kDotRegisters = 8;

EDGESPEC_INLINE Words dot_bytes(Words sum, Words a, Words b) {
  sum += Words(_mm256_madd_epi16(_mm256_maddubs_epi16(__m256i(a), __m256i(b)), _mm256_set1_epi16(1)));
  keep_in_register(sum);
  return sum;
}

// The peak is that of narrow sums, which take two instructions where dot_bytes takes three.
struct NarrowPeak {
  static constexpr int kProducts = 4 * kLanes;

  EDGESPEC_INLINE Words add(Words sum, Words a, Words b) {
    return Words(add_pairs(__m256i(sum), __m256i(a), __m256i(b)));
  }
};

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
    const int whole = -128 * (first[0] + first[1] + second[0] + second[1]);
    block.starts[kSplitStart] = whole + 2 * kLowBias;
    block.starts[kWidenedStart] = whole - own_products(block);
  }
};

template <Packing P> struct Dot {
  EDGESPEC_INLINE Words start(const ActivationBlock& input, int group) {
    constexpr int kZero = kGrid<P>.zero;
    return kZero ? splat_word(input.starts + start_of(kZero, group)) : Words{};
  }
  EDGESPEC_INLINE Words add(Words sum, Words levels, Words x) { return NarrowPeak::add(sum, levels, x); }
  EDGESPEC_INLINE Lanes scaled(Words sum, Lanes scale) {
    return to_lanes(Words(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1)))) * scale;
  }
};

}  // namespace
}  // namespace edgespec

#include "product_x86.h"

namespace edgespec {
namespace {

// Nibbles are cheap to unpack again. Up to here that is as fast as storing them, and faster by a
// fifth when the core's other hardware thread is busy.
constexpr int kRepeatedRows = 16;

template <Packing P>
EDGESPEC_INLINE void unpack_for_each_tile(const uint8_t* block, const Scales& scales,
                                          const ActivationBlock* input, int rows, float* out) {
  for (int tiles = (rows + kDirectRows - 1) / kDirectRows; tiles > 0; --tiles) {
    const int share = rows / tiles;
    multiply_direct<P>(block, scales, input, share, out);
    rows -= share, input += share, out += share * kPanel;
  }
}

template <Packing P> void multiply_integers(const Product& job) {
  if constexpr (kGrid<P>.zero == 128) {
    if (job.rows <= kSplitRows) multiply_split<P>(job);
    else sweep<P, widen_and_multiply<P>>(job);
  } else {
    if constexpr (kGrid<P>.bits == 4)
      if (job.rows > kDirectRows && job.rows <= kRepeatedRows) return sweep<P, unpack_for_each_tile<P>>(job);
    multiply_in_tiles<P>(job);
  }
}

}  // namespace
}  // namespace edgespec

#include "kernel_set.h"

namespace edgespec {
extern const Kernels kAvx2 = kernel_set<NarrowStarts, NarrowPeak>("avx2");
}
