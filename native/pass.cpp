#include "pass.h"

namespace edgespec {

Activations Pass::prepare(const float* x, int columns, const float* norm) {
  const Activations input = input_.reserve(rows.size(), columns);
  each_tile([&](Tile tile) {
    each_share(tile.rows, columns, [&](int first, int count) {
      for (int row = 0; row < tile.rows; ++row) {
        const float* source = x + size_t(tile.first + row) * columns;
        float* values = input.values + size_t(tile.first + row) * columns + first;
        if (norm)
          kernels.normalize(source + first, kernels.inverse_rms(source, columns, shape.norm_epsilon),
                            norm + first, count, values);
        else
          std::memcpy(values, source + first, sizeof(float) * count);
        kernels.quantize(values, count / kBlock, input.blocks_of(tile) + first / kBlock * tile.rows + row,
                         tile.rows);
      }
    });
  });
  return input;
}

void Pass::copy_row(const Activations& from, int row, const Activations& to, Tile tile, int place,
                    bool with_floats) const {
  const Tile home = tile_at(((row + 1) * tiles() - 1) / int(rows.size()));
  const ActivationBlock* source = from.blocks_of(home) + (row - home.first);
  ActivationBlock* target = to.blocks_of(tile) + place;
  const size_t columns = from.columns;
  for (size_t b = 0; b < columns / kBlock; ++b) target[b * tile.rows] = source[b * home.rows];
  if (with_floats) std::copy_n(from.values + row * columns, columns, to.values + (tile.first + place) * columns);
}

float* Pass::project(std::initializer_list<Projection> parts, const Activations& input) {
  size_t width = 0, panels = 0;
  const Matrix* last = nullptr;
  for (const Projection& part : parts)
    if (part.matrix) last = part.matrix, width += last->rows, panels += last->panels.size();
  float* outputs = projected.reserve(rows.size() * width);
  each_panel(*last, int(panels), [&](int panel, Tile tile) {
    float* target = outputs + tile.first * width;
    const Projection* part = parts.begin();
    for (; !part->matrix || panel >= int(part->matrix->panels.size()); ++part)
      if (part->matrix) panel -= int(part->matrix->panels.size()), target += part->matrix->rows;
    const int columns = part->matrix->panel_width(panel);
    alignas(64) PanelOutput out;
    multiply(*part->matrix, panel, input, tile, out);
    if (part->bias) add_bias(*part->bias, panel, columns, tile.rows, out);
    copy_out(out, tile.rows, columns, target + panel * kPanel, width);
  });
  return outputs;
}

void Pass::hand_on(const float* out, int panel, Tile tile, const Activations& next,
                   const Matrix& reader) const {
  if (reader.format->grid().bits)
    return kernels.quantize(out, tile.rows, next.blocks_of(tile) + panel * tile.rows, 1);
  float* values = next.values + size_t(tile.first) * next.columns;
  copy_out(out, tile.rows, kPanel, values + panel * kPanel, next.columns);
}

void Pass::add_to_stream(float* stream, const Matrix& matrix, const Activations& input,
                         const Vector& bias, const Vector& norm) {
  const size_t hidden = shape.hidden;
  float* updates = norm.empty() ? nullptr : updates_.reserve(rows.size() * hidden);
  each_panel(matrix, int(matrix.panels.size()), [&](int panel, Tile tile) {
    alignas(64) PanelOutput out;
    multiply(matrix, panel, input, tile, out);
    add_bias(bias, panel, kPanel, tile.rows, out);
    const size_t start = tile.first * hidden + panel * kPanel;
    if (updates) return copy_out(out, tile.rows, kPanel, updates + start, hidden);
    for (int row = 0; row < tile.rows; ++row) {
      float* target = stream + start + row * hidden;
      for (int i = 0; i < kPanel; ++i) target[i] += out[row * kPanel + i];
    }
  });
  if (!updates) return;
  each_row(shape.hidden, [&](int row) {
    float* update = updates + row * hidden;
    normalize(update, shape.hidden, norm);
    for (size_t i = 0; i < hidden; ++i) stream[row * hidden + i] += update[i];
  });
}

}  // namespace edgespec
