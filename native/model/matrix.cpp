#include "matrix.h"

namespace edgespec {

size_t Matrix::panel_bytes() const {
  return unit_bytes(format->grid()) * (columns / format->unit_columns());
}

void Matrix::read_row(int row, float* out) const {
  dequantize(format->packing, panels[row / kPanel], row % kPanel, columns / kBlock, out);
}

void Matrix::copy_row(int row, const Matrix& source, int source_row) {
  const Grid grid = format->grid();
  const int channel = row % kPanel, source_channel = source_row % kPanel;
  for (size_t at = 0, end = panel_bytes(); at < end; at += unit_bytes(grid)) {
    uint8_t* to = panels[row / kPanel] + at;
    const uint8_t* from = source.panels[source_row / kPanel] + at;
    for (int i = 0; i < grid.halves; ++i)
      std::memcpy(to + half_at(i, channel), from + half_at(i, source_channel), 2);
    for (int i = 0; i < grid.words + grid.blocks * grid.bits; ++i)
      std::memcpy(to + word_at(grid, i, channel), from + word_at(grid, i, source_channel), 4);
  }
}

void dequantize_rows(const WeightFormat& format, const uint8_t* values, const uint16_t* scales, size_t rows,
                     int columns, float* out) {
  const int width = format.unit_columns();
  const size_t units = rows * (columns / width);
  std::vector<uint8_t> panel(unit_bytes(format.grid()));
  for (size_t first = 0; first < units; first += kPanel) {  // each unit as a row of its own
    const int count = int(std::min<size_t>(kPanel, units - first));
    format.pack({values + first * format.stored_bytes, format.scales_apart ? scales + first : nullptr, count, 1},
                panel.data());
    for (int i = 0; i < count; ++i)
      dequantize(format.packing, panel.data(), i, width / kBlock, out + (first + i) * width);
  }
}

}  // namespace edgespec
