// The reference that every other set must equal.
#include "lanes_scalar.h"

namespace edgespec {
namespace {

template <int Bits>
void multiply_block(const uint8_t* block, const ActivationBlock* input, int rows, float* out) {
  for (int channel = 0; channel < kPanel; ++channel) {
    const uint8_t* lane = block + kScaleBytes + channel / 16 * Bits * kLine + channel % 16 * 4;
    int16_t weights[kBlock];
    EDGESPEC_UNROLL
    for (int quad = 0; quad < 8; ++quad)
      for (int i = 0; i < 4; ++i)
        weights[quad * 4 + i] = Bits == 8 ? lane[quad * kLine + i] - 128
                                          : (lane[quad / 2 * kLine + i] >> quad % 2 * 4 & 15) - 8;
    const float scale = load_half(block + 2 * channel);
    for (int row = 0; row < rows; ++row) {
      int32_t sum = 0;
      for (int k = 0; k < kBlock; ++k) sum += weights[k] * input[row].values[k];
      float& total = out[row * kPanel + channel];
      total = fused(float(sum) * scale, input[row].scale, total);
    }
  }
}

}  // namespace
}  // namespace edgespec

#include "kernel_set.h"

namespace edgespec {
extern const Kernels kScalar = kernel_set("scalar");
}
