// The reference that every other set must equal.
#include "lanes_scalar.h"
// This builds on the lanes.
#include "sweep.h"

namespace edgespec {
namespace {

constexpr int kDotRegisters = 8;

EDGESPEC_INLINE Words dot_bytes(Words sum, Words a, Words b) {
  for (int shift = 0; shift < 32; shift += 8) sum += Words(uint8_t(a >> shift) * int8_t(b >> shift));
  return sum;
}

template <Packing P> void unpack_levels(const uint8_t* block, int channel, int zero, int16_t* out) {
  EDGESPEC_UNROLL
  for (int step = 0; step < kSteps; ++step) {
    const Words levels = levels_at<P>(block, channel, step);
    for (int i = 0; i < 4; ++i) out[4 * step + i] = int16_t(int(levels >> 8 * i & 255) - zero);
  }
}

template <Packing P>
void multiply_block(const uint8_t* block, const Scales& scales, const ActivationBlock* input,
                    int rows, float* out) {
  constexpr Grid grid = kGrid<P>;
  for (int channel = 0; channel < kPanel; ++channel) {
    int16_t weights[kBlock];
    unpack_levels<P>(block, channel, grid.zero, weights);
    for (int row = 0; row < rows; ++row) {
      float& total = out[row * kPanel + channel];
      for (int g = 0; g < kBlock / grid.group; ++g) {
        int32_t sum = 0;
        for (int k = g * grid.group; k < (g + 1) * grid.group; ++k)
          sum += weights[k] * input[row].values[k];
        total = fused(float(sum) * scales.scale[g][channel], input[row].scale, total);
      }
      if (grid.offsets) total = fused(scales.offset[channel], input[row].sum, total);
    }
  }
}

template <Packing P> void multiply_integers(const Product& job) { sweep<P, multiply_block<P>>(job); }

template <Packing P> void dequantize_unit(const uint8_t* unit, int channel, float* out) {
  constexpr Grid grid = kGrid<P>;
  if constexpr (!grid.bits) {
    for (int k = 0; k < kBlock; ++k) out[k] = floats_at<P>(unit, channel, k);
  } else {
    Scales scales[grid.blocks];
    unpack_scales<P>(unit, channel, scales);
    for (int b = 0; b < grid.blocks; ++b) {
      int16_t levels[kBlock];
      unpack_levels<P>(unit + block_at(grid, b), channel, grid.offsets ? 0 : grid.zero, levels);
      for (int k = 0; k < kBlock; ++k, ++out) {
        *out = scales[b].scale[k / grid.group][channel] * float(levels[k]);
        if (grid.offsets) *out += scales[b].offset[channel];
      }
    }
  }
}

}  // namespace

void dequantize(Packing packing, const uint8_t* panel, int channel, int blocks, float* out) {
  with_packing(packing, [&](auto tag) {
    constexpr Packing P = decltype(tag)::value;
    for (int b = 0; b < blocks; b += kGrid<P>.blocks, panel += unit_bytes(kGrid<P>))
      dequantize_unit<P>(panel, channel, out + b * kBlock);
  });
}

}  // namespace edgespec

#include "kernel_set.h"

namespace edgespec {
extern const Kernels kScalar = kernel_set("scalar");
}
