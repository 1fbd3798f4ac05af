// A weight matrix, packed in panels for the kernels.
#pragma once

#include <algorithm>
#include <vector>

#include "format.h"

namespace edgespec {

struct Matrix {
  int rows = 0, columns = 0;
  const WeightFormat* format = nullptr;  // null while the matrix is absent
  std::vector<uint8_t*> panels;
  // The weights of the product that comes after this one's.
  const uint8_t* following = nullptr;
  size_t following_bytes = 0;

  size_t panel_bytes() const;
  int panel_width(int panel) const { return std::min(kPanel, rows - panel * kPanel); }

  void read_row(int row, float* out) const;
  // Both matrices have the same columns and format.
  void copy_row(int row, const Matrix& source, int source_row);
};

// Rows as their format stores them, to floats: for a table that stays in its file.
void dequantize_rows(const WeightFormat& format, const uint8_t* values, const uint16_t* scales, size_t rows,
                     int columns, float* out);

}  // namespace edgespec
