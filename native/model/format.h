// The ways in which a file may store a matrix.
#pragma once

#include <string>
#include <vector>

#include "../kernels/packing.h"

namespace edgespec {

// Up to a panel of rows, as they are stored.
struct StoredPanel {
  const uint8_t* values;
  const uint16_t* scales;  // where the format keeps them apart
  int rows, units;
};

struct WeightFormat {
  const char* name;  // a bundle's, or GGUF's
  Packing packing;
  int stored_bytes;   // of one row's unit
  bool scales_apart;  // a float16 for each unit
  // Returns false if a scale or a weight is not finite.
  bool (*pack)(const StoredPanel& stored, uint8_t* panel);

  Grid grid() const { return grid_of(packing); }
  int unit_columns() const { return grid().blocks * kBlock; }
  size_t row_bytes(int columns) const { return size_t(columns / unit_columns()) * stored_bytes; }
  size_t row_scales(int columns) const { return scales_apart ? columns / kBlock : 0; }
};

const std::vector<WeightFormat>& weight_formats();
const WeightFormat& format_named(const std::string& name);

}  // namespace edgespec
