// Checks each weight type's product alone: every set gives the scalar set's bits, for any number of
// rows, and those are the product of the type's own values.
#pragma once

#include <cmath>

#include "random_model.h"

namespace edgespec {

class ProductCheck {
 public:
  ProductCheck(const WeightFormat& format, bool extreme)
      : format_(format), inputs_(kRows * kColumns) {
    Random random(3);
    const StoredRows stored = random_rows(random, {"", kPanel, kColumns}, format, extreme);
    const int units = kColumns / format.unit_columns();
    format.pack({stored.values.data(), stored.scales.data(), kPanel, units},
                panel_.reserve(units * unit_bytes(format.grid())));
    for (size_t i = 0; i < inputs_.size(); ++i)
      inputs_[i] = extreme ? (i / kColumns % 2 ? 1 : -1) : random.within_one();
  }

  static constexpr int kRows = 13, kColumns = 512, kBlocks = kColumns / kBlock;

  std::vector<float> multiply(const Kernels& kernels, int rows) {
    ActivationBlock* blocks = blocks_.reserve(kRows * kBlocks);
    for (int row = 0; row < rows; ++row)
      kernels.quantize(&inputs_[row * kColumns], kBlocks, blocks + row, rows);
    std::vector<float> out(rows * kPanel);
    kernels.multiply({panel_.data(), format_.packing, kBlocks, rows, blocks, inputs_.data(), out.data()});
    return out;
  }

  // Of the last product, which had all rows.
  bool is_right(const std::vector<float>& out) const {
    for (int channel = 0; channel < kPanel; ++channel) {
      float weights[kColumns];
      dequantize(format_.packing, panel_.data(), channel, kBlocks, weights);
      for (int row = 0; row < kRows; ++row) {
        double sum = 0, size = 0;
        for (int k = 0; k < kColumns; ++k) {
          const ActivationBlock& block = blocks_.data()[k / kBlock * kRows + row];
          const double x = format_.grid().bits ? double(block.scale) * block.values[k % kBlock]
                                               : inputs_[row * kColumns + k];
          sum += x * weights[k], size += std::fabs(x * weights[k]);
        }
        if (!(std::fabs(out[row * kPanel + channel] - sum) <= 1e-5 * size + 1e-9)) return false;
      }
    }
    return true;
  }

 private:
  const WeightFormat& format_;
  std::vector<float> inputs_;
  Scratch<uint8_t> panel_;
  Scratch<ActivationBlock> blocks_;
};

}  // namespace edgespec
