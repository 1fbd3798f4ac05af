// What the blocks of a pass share: its rows, scratch space, and the products.
//
// Threads divide outputs and never a sum, and each row is rounded alone. So neither the threads nor
// a row's company change a bit of it.
#pragma once

#include <algorithm>
#include <cstring>

#include "layers/early_exit.h"
#include "layers/rope.h"

namespace edgespec {

class Sequence;

struct Row {
  Sequence* sequence;
  int node;              // in its sequence's pending tree; -1 if it only reads that sequence's cache
  int position;
  int index;             // in the batch
  const uint8_t* steps;  // [sublayers]; null runs everything

  Step step(size_t sublayer) const { return steps ? Step(steps[sublayer]) : kRun; }
};

// One sequence's rows among those that run a block.
struct Span {
  Sequence& sequence;
  int first, end;
};

// Below this many values, waking the other threads costs more than it saves.
constexpr int kParallelValues = 8192;

// A product takes its rows in tiles of this many or more, but fewer than twice as many: enough to
// hide the reading of the weights, and few enough for their inputs to stay in the L2 cache.
constexpr int kTileRowsLeast = kMaxProductRows / 2;

struct Tile {
  int first, rows;
};

using PanelOutput = float[kMaxProductRows * kPanel];

// The input of a product, in both forms that a weight format may need.
struct Activations {
  int columns;
  float* values;               // [rows][columns]
  ActivationBlock* quantized;  // by tile, [columns / kBlock][the tile's rows]

  ActivationBlock* blocks_of(Tile tile) const {
    return quantized + size_t(tile.first) * (columns / kBlock);
  }
};

class ActivationSpace {
 public:
  Activations reserve(size_t rows, int columns) {
    return {columns, values_.reserve(rows * columns), blocks_.reserve(rows * columns / kBlock)};
  }

 private:
  Scratch<float> values_;
  Scratch<ActivationBlock> blocks_;
};

struct Projection {
  const Matrix* matrix;  // null to leave it out
  const Vector* bias = nullptr;
};

class Pass {
 public:
  // What one row's attention sees.
  struct View {
    int path, depth;  // where its pending slots lie in `paths`, from the root down
    int first_slot, recent_page;
  };

  Pass(Pool& pool, const Kernels& kernels, const Shape& shape)
      : pool(pool), kernels(kernels), shape(shape), angles(shape.ropes) {}

  // Makes x, [rows][columns], the input of the next products. It is normalised if there is a norm.
  Activations prepare(const float* x, int columns, const float* norm);
  // Room for one product's output as the input of the next.
  Activations intermediate(int columns) { return intermediate(columns, rows.size()); }
  Activations intermediate(int columns, size_t count) { return intermediate_.reserve(count, columns); }
  // Copies one of the pass's rows into a tile of another input.
  void copy_row(const Activations& from, int row, const Activations& to, Tile tile, int place,
                bool with_floats) const;

  template <class Visit> void each_span(const Visit& visit) const {
    for (int first = 0, end = 0, count = int(rows.size()); first < count; first = end) {
      while (end < count && rows[end].sequence == rows[first].sequence) ++end;
      visit(Span{*rows[first].sequence, first, end});
    }
  }
  // These two use all threads where there are enough values. A share is whole blocks of columns.
  template <class Work> void each_row(int columns, const Work& work) {
    const int count = int(rows.size());
    if (size_t(count) * columns >= kParallelValues) return pool.run(count, [&](int row, int) { work(row); });
    for (int row = 0; row < count; ++row) work(row);
  }
  template <class Work> void each_share(int count, int columns, const Work& work) {
    const int blocks = columns / kBlock;
    const int tasks = size_t(count) * columns < kParallelValues ? 1 : std::min(pool.threads(), blocks);
    pool.run(tasks, [&](int task, int) {
      const int first = blocks * task / tasks, end = blocks * (task + 1) / tasks;
      work(first * kBlock, (end - first) * kBlock);
    });
  }

  // Calls work(panel, tile) for all of each, on all threads. `matrix` is one of the product's.
  template <class Work> void each_panel(const Matrix& matrix, int panels, const Work& work) {
    pool.expect(matrix.following, matrix.following_bytes);
    each_tile([&](Tile tile) { pool.run(panels, [&](int panel, int) { work(panel, tile); }); });
  }
  void multiply(const Matrix& matrix, int panel, const Activations& input, Tile tile,
                float* out) const {
    kernels.multiply({matrix.panels[panel], matrix.format->packing, input.columns / kBlock, tile.rows,
                      input.blocks_of(tile), input.values + size_t(tile.first) * input.columns, out});
  }
  // Matrices that share an input. Their outputs lie side by side in `projected`, which it returns.
  float* project(std::initializer_list<Projection> parts, const Activations& input);
  // A panel's output is exactly one block of the next input, so it is rounded on the spot.
  void hand_on(const float* out, int panel, Tile tile, const Activations& next,
               const Matrix& reader) const;
  void add_to_stream(float* stream, const Matrix& matrix, const Activations& input,
                     const Vector& bias, const Vector& norm);
  void normalize(float* x, int size, const Vector& norm) const {
    kernels.normalize(x, kernels.inverse_rms(x, size, shape.norm_epsilon), norm.data(), size, x);
  }

  Pool& pool;
  const Kernels& kernels;
  const Shape& shape;
  std::vector<Row> rows;  // those that the present stage works on, one sequence after another
  const float* inputs = nullptr;  // of a draft head's attention, in place of the stream
  RopeAngles angles;
  Scratch<float> projected, mixed, scores, gathered, estimates;
  Scratch<float> layer_inputs;  // [the batch's rows][layers][Shape::layer_embedding]
  ActivationSpace routed;       // rows, in the order of their experts
  std::vector<int> paths;
  std::vector<View> views;

 private:
  int tiles() const { return std::max(int(rows.size()) / kTileRowsLeast, 1); }
  Tile tile_at(int i) const {
    const int count = int(rows.size()), first = count * i / tiles();
    return {first, count * (i + 1) / tiles() - first};
  }
  template <class Visit> void each_tile(const Visit& visit) const {
    for (int i = 0; i < tiles(); ++i) visit(tile_at(i));
  }

  ActivationSpace input_, intermediate_;
  Scratch<float> updates_;
};

inline void add_bias(const Vector& bias, int panel, int width, int rows, float* out) {
  if (bias.empty()) return;
  for (int row = 0; row < rows; ++row)
    for (int i = 0; i < width; ++i) out[row * kPanel + i] += bias[panel * kPanel + i];
}

inline void copy_out(const float* out, int rows, int width, float* target, size_t stride) {
  for (int row = 0; row < rows; ++row) {
    if (width == kPanel) std::memcpy(target + row * stride, out + row * kPanel, sizeof(float) * kPanel);
    else std::memcpy(target + row * stride, out + row * kPanel, sizeof(float) * width);
  }
}

}  // namespace edgespec
