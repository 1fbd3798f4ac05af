// Writing one head's key or value into a cache page. Include elementwise.h first.
#pragma once

namespace edgespec {
namespace {

constexpr float kLargestHalf = 65504.0f;

struct Encoded {
  union {
    uint16_t halves[kMaxHeadDim];
    int8_t codes[kMaxHeadDim];
  };
  uint16_t scale;
};

EDGESPEC_INLINE uint16_t scale_to_half(float scale) {
  return float_to_half(greatest(least(scale, kLargestHalf), 1e-6f));
}

void encode_levels(const float* x, int n, int padded, Encoded& out) {
  constexpr float kLevelsInOneDeviation = 46;
  const Lanes factor = splat(kLevelsInOneDeviation * inverse_rms(x, n, 1e-20f));
  float chosen[kMaxHeadDim];
  for (int i = 0; i < padded; i += kLanes) {
    const Lanes value = load(x + i), magnitude = absolute(value) * factor;
    Lanes code = where_greater(splat(0), value, splat(8)), level = splat(kLevels[0]);
    EDGESPEC_UNROLL
    for (int step = 1; step < 8; ++step) {
      const Lanes boundary = splat(0.5f * float(kLevels[step - 1] + kLevels[step]));
      const Lanes rise = splat(float(kLevels[step] - kLevels[step - 1]));
      code = code + where_greater(magnitude, boundary, splat(1));
      level = level + where_greater(magnitude, boundary, rise);
    }
    store_int8(out.codes + i, code);
    store(chosen + i, level - where_greater(splat(0), value, level + level));
  }
  // This scale keeps the vector's length along itself, so attention is not biased towards zero.
  out.scale = scale_to_half(dot(x, x, n) / greatest(dot(x, chosen, n), 1e-20f) / kLevelUnit);
}

void encode(const float* head, int n, int bits, Encoded& out) {
  const int padded = divide_up(n, kStrip) * kStrip;
  float x[kMaxHeadDim];
  std::memcpy(x, head, sizeof(float) * n);
  for (int i = n; i < padded; ++i) x[i] = 0;
  if (bits == 16) {
    for (int i = 0; i < padded; i += kLanes)
      store_half(out.halves + i,
                 minimum(maximum(load(x + i), splat(-kLargestHalf)), splat(kLargestHalf)));
  } else if (bits == 8) {
    out.scale = scale_to_half(largest_magnitude(x, padded) / (127 * kLevelUnit));
    const Lanes factor = splat(1.0f / (half_to_float(out.scale) * kLevelUnit));
    for (int i = 0; i < padded; i += kLanes)
      store_int8(out.codes + i, to_int8_grid(load(x + i) * factor));
  } else {
    encode_levels(x, n, padded, out);
  }
}

void store_key(const float* head, int head_dim, int bits, uint8_t* page, int slot) {
  Encoded key;
  encode(head, head_dim, bits, key);
  if (bits == 16) {
    for (int d = 0; d < head_dim; ++d) std::memcpy(page + code_at(16, d, slot), key.halves + d, 2);
    return;
  }
  std::memcpy(page + 2 * slot, &key.scale, 2);
  for (int d = 0; d < head_dim; d += 32 / bits) {
    auto word = read_as<uint32_t>(key.codes + d);
    if (bits == 4) word |= read_as<uint32_t>(key.codes + d + 4) << 4;
    std::memcpy(page + page_scale_bytes(bits) + code_at(bits, d, slot), &word, 4);
  }
}

void store_value(const float* head, int head_dim, int bits, uint8_t* page, int slot) {
  Encoded value;
  encode(head, head_dim, bits, value);
  if (bits < 16) std::memcpy(page + 2 * slot, &value.scale, 2);
  uint8_t* strips = page + page_scale_bytes(bits);
  for (int d = 0; d < head_dim; d += kStrip, strips += kPage * strip_bytes(bits)) {
    if (bits == 16) {
      std::memcpy(strips + code_at(16, slot, 0), value.halves + d, strip_bytes(16));
    } else {
      uint32_t codes[kStrip];
      for (int i = 0; i < kStrip; ++i) codes[i] = uint8_t(value.codes[d + i]);
      set_strip(strips, bits, slot, codes);
    }
  }
}

}  // namespace
}  // namespace edgespec
