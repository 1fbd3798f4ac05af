// The ways in which a matrix may be stored. Packing and reading follow from the description.
#pragma once

#include <stdexcept>
#include <string>

#include "../kernels/kernels.h"

namespace edgespec {

struct WeightFormat {
  enum Input { kInt8, kFloat };

  const char* name;
  int bits;
  int group;    // weights that share a float16 scale; 0 where they are float16 themselves
  int zero;     // the code that stands for 0
  Input input;  // what activations are rounded to before they meet these weights

  size_t row_bytes(int columns) const { return size_t(columns) * bits / 8; }
  size_t row_scales(int columns) const { return group ? columns / group : 0; }
};

inline constexpr WeightFormat kFormats[] = {
    {"int4", 4, kBlock, 8, WeightFormat::kInt8},
    {"int8", 8, kBlock, 128, WeightFormat::kInt8},
    {"f16", 16, 0, 0, WeightFormat::kFloat},
};

inline const WeightFormat& format_named(const std::string& name) {
  for (const WeightFormat& format : kFormats)
    if (name == format.name) return format;
  throw std::invalid_argument("a weight format is unknown");
}

}  // namespace edgespec
