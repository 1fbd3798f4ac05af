#include "pass.h"

namespace edgespec {
namespace {

// Below this many values, waking the other threads costs more than it saves.
constexpr int kParallelValues = 8192;

}  // namespace

Activations Pass::prepare(const float* x, int columns, const float* norm) {
  const Activations input = input_.reserve(rows.size(), columns);
  const int blocks = columns / kBlock;
  each_tile([&](Tile tile) {
    const int tasks = tile.rows * columns < kParallelValues ? 1 : std::min(pool.threads(), blocks);
    pool.run(tasks, [&](int task, int) {
      const int first = blocks * task / tasks, count = blocks * (task + 1) / tasks - first;
      for (int row = 0; row < tile.rows; ++row) {
        const float* source = x + size_t(tile.first + row) * columns;
        float* values = input.values + size_t(tile.first + row) * columns + first * kBlock;
        if (norm)
          kernels.normalize(source + first * kBlock,
                            kernels.inverse_rms(source, columns, shape.norm_epsilon),
                            norm + first * kBlock, count * kBlock, values);
        else
          std::memcpy(values, source + first * kBlock, sizeof(float) * count * kBlock);
        kernels.quantize(values, count, input.blocks_of(tile) + first * tile.rows + row, tile.rows);
      }
    });
  });
  return input;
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
  pool.run(int(rows.size()), [&](int row, int) {
    float* update = updates + row * hidden;
    normalize(update, shape.hidden, norm);
    for (size_t i = 0; i < hidden; ++i) stream[row * hidden + i] += update[i];
  });
}

}  // namespace edgespec
