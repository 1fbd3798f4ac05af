// Seeded random models. They use whole numbers and exact scaling alone, so that every compiler,
// standard library and CPU builds the same one.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "../forward.h"

namespace edgespec {

class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  int below(int limit) {
    state_ = state_ * 6364136223846793005u + 1442695040888963407u;
    return int((state_ >> 33) % uint64_t(limit));
  }
  float within_one() { return float(below(2049) - 1024) / 1024; }
  // A float16 of either sign, with a magnitude from 2^exponent to twice that.
  uint16_t half(int exponent) {
    const int sign = below(2);
    return uint16_t(sign << 15 | (exponent + 15) << 10 | below(1024));
  }

 private:
  uint64_t state_;
};

struct TensorSize {
  std::string name;
  int rows, columns;
};

// Of all kinds of block. A model takes those that it has.
inline std::vector<std::string> matrix_names(const Shape& shape, bool tied) {
  std::vector<std::string> names{"embedding"};
  if (!tied) names.push_back("head");
  const auto add = [&](std::initializer_list<const char*> parts) {
    for (size_t i = 0; i < shape.layers.size(); ++i)
      for (const char* part : parts) names.push_back("layers." + std::to_string(i) + "." + part);
  };
  add({"q", "k", "v", "o", "gate", "up", "down"});
  add({"conv_in", "delta_qkv", "delta_z", "delta_b", "delta_a", "router", "expert_gate", "expert_up",
       "expert_down", "embedding_gate", "embedding_out"});
  names.push_back("layer_projection");
  return names;
}

inline std::vector<TensorSize> matrix_sizes(const Model& model) {
  std::vector<TensorSize> sizes;
  for (const auto& [name, matrix] : model.weights.matrices()) sizes.push_back({name, matrix->rows, matrix->columns});
  return sizes;
}

// Beside those that it needs, the optional biases, or the other optional vectors.
inline std::vector<TensorSize> vector_sizes(const Model& model, bool biases, bool others) {
  std::vector<TensorSize> sizes;
  for (const auto& [name, declared] : model.weights.vectors())
    if (!declared.vector->empty() || (name.find("bias") == std::string::npos ? others : biases))
      sizes.push_back({name, 1, declared.size});
  return sizes;
}

// Rows as a file stores them.
struct StoredRows {
  std::vector<uint8_t> values;
  std::vector<uint16_t> scales;

  void load(Model& model, Pool& pool, const std::string& name, int first_row = 0) const {
    model.weights.set_rows(pool, name, first_row, values.data(), values.size(), scales.data(),
                           scales.size());
  }
};

// Random bytes, but for the floats among them, which get the size that the type's levels call for.
inline void add_unit(Random& random, const WeightFormat& format, int fill, StoredRows& rows) {
  const Packing packing = format.packing;
  const Grid grid = format.grid();
  const size_t start = rows.values.size();
  for (int i = 0; i < format.stored_bytes; ++i)
    rows.values.push_back(uint8_t(fill < 0 ? random.below(256) : fill));
  uint8_t* unit = rows.values.data() + start;
  const int level_bits = grid.zero == 128 ? 8 : grid.bits ? grid.bits : 2;
  const auto half = [&] {  // some are subnormal
    return random.half(random.below(16) ? std::max(-1 - level_bits - (grid.words ? 6 : 0), -14) : -15);
  };
  if (format.scales_apart) return rows.scales.push_back(half());
  if (packing == kMxfp4) return void(*unit = uint8_t(122 + random.below(3)));
  for (int i = 0; i < (packing == kF32 ? kBlock : packing == kIq4Xs ? 1 : grid.halves); ++i) {
    uint16_t bits = packing == kF32 ? random.half(-3) : half();
    if (packing == kBf16 || packing == kF32) bits = (bits & 0x807f) | 124 << 7;
    std::memcpy(unit + (packing == kQ6_K ? 208 : packing == kF32 ? 4 * i + 2 : 2 * i), &bits, 2);
  }
}

// Extreme units hold only the lowest or only the highest code. As an embedding they also make
// extreme activations, and the two together are what would saturate a narrow sum.
inline StoredRows random_rows(Random& random, const TensorSize& size, const WeightFormat& format,
                              bool extreme) {
  StoredRows rows;
  for (int unit = 0; unit < size.rows * size.columns / format.unit_columns(); ++unit) {
    const int kind = extreme ? random.below(3) : 2;
    add_unit(random, format, kind == 2 ? -1 : 255 * kind, rows);
  }
  return rows;
}

struct Extras {
  bool biases = false, norms = false, extreme = false;
};

inline const char* format_of(int bits) { return bits == 4 ? "int4" : bits == 8 ? "int8" : "f16"; }

inline void fill(Model& model, Pool& pool, const Extras& extras, Random random) {
  const Shape& shape = model.shape;
  for (const TensorSize& size : matrix_sizes(model))
    random_rows(random, size, format_named(shape.formats.at(size.name)), extras.extreme)
        .load(model, pool, size.name);
  for (const TensorSize& size : vector_sizes(model, extras.biases, extras.norms)) {
    const auto is = [&](const char* part) { return size.name.find(part) != std::string::npos; };
    const float centre = is("delta_rate") ? -0.5f : is("bias") || is("conv") ? 0 : 1;
    std::vector<float> values(size.columns, centre);
    if (!extras.extreme)
      for (float& value : values) value += random.within_one() / 2;
    model.weights.set_vector(size.name, values.data(), values.size());
  }
}

// A model, and all that runs it.
struct Engine {
  Engine(const Shape& shape, const Kernels& kernels, int threads)
      : pool(std::make_shared<Pool>(threads)),
        model(std::make_shared<Model>(shape)),
        batch(model, pool, kernels) {}

  Sequence sequence() const { return {model, pages, pool}; }

  std::shared_ptr<Pool> pool;
  std::shared_ptr<Model> model;
  std::shared_ptr<PagePool> pages = std::make_shared<PagePool>();
  Batch batch;
};

}  // namespace edgespec
