// A model's tensors by name. The matrices lie in one run of memory, in the order in which a pass
// reads them. That order follows from the shape alone, so the run can be a file that is mapped.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "../memory.h"
#include "../pool.h"
#include "matrix.h"
#include "shape.h"

namespace edgespec {

using Vector = std::vector<float>;  // an optional one is empty when the model lacks it

// Matrices that were packed before. They must outlive the model, which never writes to them.
struct Packed {
  const uint8_t* data = nullptr;
  size_t bytes = 0;
};

class Weights {
 public:
  explicit Weights(const Shape& shape) : shape_(shape) {}
  Weights(const Weights&) = delete;

  // First each part of the model declares its tensors, which must then stay where they are.
  bool has(const std::string& matrix) const { return shape_.formats.count(matrix); }
  void declare(const std::string& name, Matrix& matrix, int rows, int columns);
  void declare(const std::string& name, Vector& vector, int size);
  void declare_optional(const std::string& name, Vector& vector, int size);
  // It is given as [rows][columns], and held as [columns][rows].
  void declare_transposed(const std::string& name, Vector& vector, int rows, int columns);
  enum Placing {
    kInterleaved = 1,  // a panel of each matrix in turn
    kSparse = 2,       // a pass reads only parts, so nothing is fetched ahead
  };
  // Puts one product's matrices next, but for those that were not declared.
  void place(std::initializer_list<Matrix*> product, int placing = 0);
  // Then they get their memory: zeros of its own, or what was packed before.
  void map(Packed packed);

  struct Declared {
    Vector* vector;
    int size, columns;
  };
  const std::map<std::string, Matrix*>& matrices() const { return matrices_; }
  const std::map<std::string, Declared>& vectors() const { return vectors_; }
  Packed packed() const { return packed_; }
  void set_vector(const std::string& name, const float* values, size_t size);
  // Rows as their format stores them, from a multiple of 32 on. False if any is not finite.
  bool set_rows(Pool& pool, const std::string& name, int first_row, const uint8_t* values,
                size_t value_bytes, const uint16_t* scales, size_t scale_count);

 private:
  struct Place {
    Matrix* matrix;
    size_t offset, stride;  // of its panels
    size_t product_start, product_end;
    bool sparse;
  };

  const Shape& shape_;
  std::vector<Place> places_;
  Packed packed_;
  std::unique_ptr<Mapping> own_;
  std::map<std::string, Matrix*> matrices_;
  std::map<std::string, Declared> vectors_;
};

}  // namespace edgespec
