#include "weights.h"

#include <algorithm>

#include "../kernels/layout.h"

namespace edgespec {

void Weights::declare(const std::string& name, Matrix& matrix, int rows, int columns) {
  require(has(name), "a weight matrix is missing");
  matrix = {rows, columns, &format_named(shape_.formats.at(name)),
            std::vector<uint8_t*>(divide_up(rows, kPanel))};
  require(columns % matrix.format->unit_columns() == 0, "a row is no whole number of blocks");
  matrices_[name] = &matrix;
}

void Weights::declare(const std::string& name, Vector& vector, int size) {
  declare_optional(name, vector, size);
  vector.resize(size);
}

void Weights::declare_optional(const std::string& name, Vector& vector, int size) {
  vectors_[name] = {&vector, size, 1};
}

void Weights::declare_transposed(const std::string& name, Vector& vector, int rows, int columns) {
  declare(name, vector, rows * columns);
  vectors_[name].columns = columns;
}

void Weights::place(std::initializer_list<Matrix*> product, int placing) {
  const bool interleaved = placing & kInterleaved, sparse = placing & kSparse;
  const size_t start = packed_.bytes;
  size_t offset = start, side_by_side = 0;
  for (const Matrix* matrix : product) {
    if (!matrix->format) continue;
    side_by_side += matrix->panel_bytes();
    packed_.bytes += matrix->panel_bytes() * matrix->panels.size();
  }
  for (Matrix* matrix : product) {
    if (!matrix->format) continue;
    const size_t bytes = matrix->panel_bytes();
    places_.push_back({matrix, offset, interleaved ? side_by_side : bytes, start, packed_.bytes, sparse});
    offset += interleaved ? bytes : bytes * matrix->panels.size();
  }
}

void Weights::map(Packed given) {
  require(!given.data || (given.bytes == packed_.bytes && uintptr_t(given.data) % kLine == 0),
          "the packed weights have the wrong size or alignment");
  if (!given.data) own_ = std::make_unique<Mapping>(packed_.bytes, true);
  packed_.data = own_ ? own_->data() : given.data;
  size_t next = 0;
  for (const auto& [matrix, offset, stride, start, end, sparse] : places_) {
    for (size_t panel = 0; panel < matrix->panels.size(); ++panel)
      matrix->panels[panel] = const_cast<uint8_t*>(packed_.data) + offset + panel * stride;
    while (next < places_.size() && places_[next].product_start < end) ++next;
    matrix->following = packed_.data + end;
    const bool is_next_whole = next < places_.size() && !places_[next].sparse;
    matrix->following_bytes = is_next_whole ? places_[next].product_end - end : 0;
  }
}

void Weights::set_vector(const std::string& name, const float* values, size_t size) {
  const auto found = vectors_.find(name);
  require(found != vectors_.end(), "no vector has this name");
  const auto [vector, declared, columns] = found->second;
  require(size == size_t(declared), "a vector has the wrong size");
  vector->resize(size);
  for (size_t i = 0, rows = size / columns; i < size; ++i) (*vector)[i % columns * rows + i / columns] = values[i];
}

bool Weights::set_rows(Pool& pool, const std::string& name, int first_row, const uint8_t* values,
                       size_t value_bytes, const uint16_t* scales, size_t scale_count) {
  const auto found = matrices_.find(name);
  require(found != matrices_.end(), "no matrix has this name");
  require(own_ != nullptr, "mapped weights cannot be changed");
  Matrix& matrix = *found->second;
  const size_t row_bytes = matrix.format->row_bytes(matrix.columns), rows = value_bytes / row_bytes;
  const size_t row_scales = matrix.format->row_scales(matrix.columns);
  require(first_row >= 0 && first_row % kPanel == 0 && first_row + rows <= size_t(matrix.rows),
          "the rows do not lie in the matrix");
  require(value_bytes == rows * row_bytes && scale_count == rows * row_scales,
          "the values and scales are not whole rows");
  // A slab lies in one huge page, so its threads would wait for each other while that is cleared.
  if (first_row == 0)
    pool.run(int(matrix.panels.size()), [&](int panel, int) {
      __atomic_fetch_or(matrix.panels[panel], 0, __ATOMIC_RELAXED);
    });
  std::atomic<bool> finite{true};
  pool.run(divide_up(int(rows), kPanel), [&](int panel, int) {
    const size_t row = size_t(panel) * kPanel;
    const StoredPanel stored{values + row * row_bytes, scales + row * row_scales,
                             int(std::min<size_t>(kPanel, rows - row)),
                             matrix.columns / matrix.format->unit_columns()};
    if (!matrix.format->pack(stored, matrix.panels[first_row / kPanel + panel])) finite = false;
  });
  return finite;
}

}  // namespace edgespec
