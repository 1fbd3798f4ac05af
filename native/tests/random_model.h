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

inline std::vector<TensorSize> matrix_sizes(const Shape& shape, bool tied) {
  const int hidden = shape.hidden;
  std::vector<TensorSize> sizes{{"embedding", shape.vocabulary, hidden}};
  if (!tied) sizes.push_back({"head", shape.vocabulary, hidden});
  for (size_t i = 0; i < shape.layers.size(); ++i) {
    const std::string at = "layers." + std::to_string(i) + ".";
    const auto& [a, dense] = shape.layers[i];
    const int queries = a.heads * a.head_dim, keys = a.kv_heads * a.head_dim, ffn = dense.intermediate;
    sizes.insert(sizes.end(), {{at + "q", queries, hidden}, {at + "k", keys, hidden},
                               {at + "v", keys, hidden}, {at + "o", hidden, queries},
                               {at + "gate", ffn, hidden}, {at + "up", ffn, hidden},
                               {at + "down", hidden, ffn}});
  }
  return sizes;
}

inline std::vector<TensorSize> vector_sizes(const Shape& shape, bool biases, bool extra_norms) {
  const int hidden = shape.hidden;
  std::vector<TensorSize> sizes{{"norm", 1, hidden}};
  for (size_t i = 0; i < shape.layers.size(); ++i) {
    const std::string at = "layers." + std::to_string(i) + ".";
    const AttentionShape& a = shape.layers[i].mixer;
    const int size = a.head_dim, keys = a.kv_heads * size;
    sizes.insert(sizes.end(), {{at + "attention_norm", 1, hidden}, {at + "ffn_norm", 1, hidden}});
    if (biases)
      sizes.insert(sizes.end(), {{at + "q_bias", 1, a.heads * size}, {at + "k_bias", 1, keys},
                                 {at + "v_bias", 1, keys}, {at + "o_bias", 1, hidden}});
    if (extra_norms)
      sizes.insert(sizes.end(), {{at + "q_norm", 1, size}, {at + "k_norm", 1, size},
                                 {at + "attention_out_norm", 1, hidden},
                                 {at + "ffn_out_norm", 1, hidden}});
  }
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
  for (const TensorSize& size : matrix_sizes(shape, !shape.formats.count("head")))
    random_rows(random, size, format_named(shape.formats.at(size.name)), extras.extreme)
        .load(model, pool, size.name);
  for (const TensorSize& size : vector_sizes(shape, extras.biases, extras.norms)) {
    const float centre = size.name.find("bias") == std::string::npos ? 1 : 0;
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
