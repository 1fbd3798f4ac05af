// A weight matrix, packed in panels for the kernels.
#pragma once

#include <vector>

#include "kernels/kernels.h"

namespace edgespec {

struct Matrix {
  int rows = 0, columns = 0;
  int bits = 0;  // 4, 8 or 16; 0 while the matrix is absent
  std::vector<uint8_t*> panels;

  size_t panel_bytes() const;
  size_t stored_row_bytes() const { return size_t(columns) * bits / 8; }

  // Packs up to one panel of rows as a bundle stores them. Float16 rows have no scales.
  void pack_panel(int panel, int count, const uint8_t* values, const uint16_t* scales);
  void read_row(int row, float* out) const;
  // Both matrices have the same columns and bits.
  void copy_row(int row, const Matrix& source, int source_row);
};

}  // namespace edgespec
