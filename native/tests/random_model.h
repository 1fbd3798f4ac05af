// Seeded random models. They use whole numbers and exact scaling alone, so that every compiler,
// standard library and CPU builds the same one.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "../decoder.h"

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
  const int hidden = shape.hidden, queries = shape.heads * shape.head_dim;
  const int keys = shape.kv_heads * shape.head_dim;
  std::vector<TensorSize> sizes{{"embedding", shape.vocabulary, hidden}};
  if (!tied) sizes.push_back({"head", shape.vocabulary, hidden});
  for (size_t i = 0; i < shape.layers.size(); ++i) {
    const std::string at = "layers." + std::to_string(i) + ".";
    sizes.insert(sizes.end(), {{at + "q", queries, hidden}, {at + "k", keys, hidden},
                               {at + "v", keys, hidden}, {at + "o", hidden, queries},
                               {at + "gate", shape.ffn, hidden}, {at + "up", shape.ffn, hidden},
                               {at + "down", hidden, shape.ffn}});
  }
  return sizes;
}

inline std::vector<TensorSize> vector_sizes(const Shape& shape, bool biases, bool extra_norms) {
  const int hidden = shape.hidden, size = shape.head_dim, keys = shape.kv_heads * size;
  std::vector<TensorSize> sizes{{"norm", 1, hidden}};
  for (size_t i = 0; i < shape.layers.size(); ++i) {
    const std::string at = "layers." + std::to_string(i) + ".";
    sizes.insert(sizes.end(), {{at + "attention_norm", 1, hidden}, {at + "ffn_norm", 1, hidden}});
    if (biases)
      sizes.insert(sizes.end(), {{at + "q_bias", 1, shape.heads * size}, {at + "k_bias", 1, keys},
                                 {at + "v_bias", 1, keys}, {at + "o_bias", 1, hidden}});
    if (extra_norms)
      sizes.insert(sizes.end(), {{at + "q_norm", 1, size}, {at + "k_norm", 1, size},
                                 {at + "attention_out_norm", 1, hidden},
                                 {at + "ffn_out_norm", 1, hidden}});
  }
  return sizes;
}

// Rows as a bundle stores them.
struct StoredRows {
  std::vector<uint8_t> values;
  std::vector<uint16_t> scales;

  void load(Decoder& decoder, const std::string& name, int first_row = 0) const {
    decoder.weights().set_rows(decoder.pool(), name, first_row, values.data(), values.size(),
                               scales.data(), scales.size());
  }
};

// Extreme blocks hold only the lowest or only the highest code. As an embedding they also make
// extreme activations, and the two together are what would saturate a narrow sum.
inline StoredRows random_rows(Random& random, const TensorSize& size, int bits, bool extreme) {
  StoredRows rows;
  for (int block = 0; block < size.rows * size.columns / kBlock; ++block) {
    if (bits == 16) {
      for (int i = 0; i < kBlock; ++i) {
        const uint16_t half = random.half(random.below(16) ? -3 : -15);  // some are subnormal
        rows.values.insert(rows.values.end(), {uint8_t(half), uint8_t(half >> 8)});
      }
      continue;
    }
    rows.scales.push_back(random.half(random.below(16) ? -1 - bits : -15));
    const int kind = extreme ? random.below(3) : 2;
    for (int i = 0; i < kBlock * bits / 8; ++i)
      rows.values.push_back(uint8_t(kind == 2 ? random.below(256) : 255 * kind));
  }
  return rows;
}

struct Extras {
  bool biases = false, norms = false, extreme = false;
};

inline void fill(Decoder& decoder, const Shape& shape, const Extras& extras, Random random) {
  for (const TensorSize& size : matrix_sizes(shape, !shape.matrix_bits.count("head")))
    random_rows(random, size, shape.matrix_bits.at(size.name), extras.extreme)
        .load(decoder, size.name);
  for (const TensorSize& size : vector_sizes(shape, extras.biases, extras.norms)) {
    const float centre = size.name.find("bias") == std::string::npos ? 1 : 0;
    std::vector<float> values(size.columns, centre);
    if (!extras.extreme)
      for (float& value : values) value += random.within_one() / 2;
    decoder.weights().set_vector(size.name, values.data(), values.size());
  }
}

}  // namespace edgespec
