// Norms, activations and rotations. Include a lanes_*.h first.
//
// Sums always run over 16 logical lanes and fold in one order, whatever the register width.
#pragma once

namespace edgespec {
namespace {

constexpr int kGroup = 16;
constexpr int kGroupRegisters = kGroup / kLanes;
constexpr float kInfinity = __builtin_inff();

EDGESPEC_INLINE Lanes rounded(Lanes x) { return (x + splat(kRounder)) - splat(kRounder); }
EDGESPEC_INLINE Lanes absolute(Lanes x) { return maximum(x, splat(0) - x); }

template <int Distance = kLanes / 2> EDGESPEC_INLINE float lane_sum(Lanes x) {
  if constexpr (Distance == 0) return first_lane(x);
  else return lane_sum<Distance / 2>(x + swapped<Distance>(x));
}

template <int Distance = kLanes / 2> EDGESPEC_INLINE float lane_max(Lanes x) {
  if constexpr (Distance == 0) return first_lane(x);
  else return lane_max<Distance / 2>(maximum(x, swapped<Distance>(x)));
}

struct GroupSum {
  Lanes parts[kGroupRegisters] = {};

  float total() {
    for (int half = kGroupRegisters / 2; half > 0; half /= 2)
      for (int i = 0; i < half; ++i) parts[i] = parts[i] + parts[i + half];
    return lane_sum(parts[0]);
  }
};

// Exactly zero below -60, so that masked positions weigh nothing and nothing goes subnormal.
EDGESPEC_INLINE Lanes exponential(Lanes input) {
  const Lanes x = minimum(maximum(input, splat(-61)), splat(80));
  const Lanes biased = fused(x, splat(1.44269504f), splat(kRounder + 127));
  const Lanes n = biased - splat(kRounder + 127);
  const Lanes r = fused(n, splat(-1.42860677e-6f), fused(n, splat(-0.693145752f), x));
  Lanes series = splat(1.0f / 720);
  series = fused(series, r, splat(1.0f / 120));
  series = fused(series, r, splat(1.0f / 24));
  series = fused(series, r, splat(1.0f / 6));
  series = fused(series, r, splat(0.5f));
  series = fused(series, r, splat(1));
  series = fused(series, r, splat(1));
  return where_greater(x, splat(-60), series * shift_to_exponent(biased));
}

float dot(const float* a, const float* b, int n) {
  GroupSum sum;
  const auto add_group = [&sum](const float* x, const float* y) {
    EDGESPEC_UNROLL
    for (int i = 0; i < kGroupRegisters; ++i)
      sum.parts[i] = fused(load(x + i * kLanes), load(y + i * kLanes), sum.parts[i]);
  };
  const int whole = n / kGroup * kGroup;
  for (int i = 0; i < whole; i += kGroup) add_group(a + i, b + i);
  if (whole < n) {
    float x[kGroup] = {}, y[kGroup] = {};
    std::memcpy(x, a + whole, sizeof(float) * (n - whole));
    std::memcpy(y, b + whole, sizeof(float) * (n - whole));
    add_group(x, y);
  }
  return sum.total();
}

float inverse_rms(const float* x, int n, float epsilon) {
  return 1.0f / __builtin_sqrtf(dot(x, x, n) / float(n) + epsilon);
}

void normalize(const float* x, float factor, const float* weight, int n, float* out) {
  for (int i = 0; i < n; ++i) out[i] = x[i] * factor * weight[i];
}

EDGESPEC_INLINE float largest_magnitude(const float* x, int n) {
  Lanes largest = splat(0);
  for (int i = 0; i < n; i += kLanes) largest = maximum(absolute(load(x + i)), largest);
  return lane_max(largest);
}

// The clamp also turns NaN into a number that can be converted.
EDGESPEC_INLINE Lanes to_int8_grid(Lanes x) {
  return rounded(minimum(maximum(x, splat(-127)), splat(127)));
}

EDGESPEC_INLINE Lanes activated(const Activation& activation, Lanes x, Lanes factor) {
  Lanes z = x;  // each is x * sigmoid(z) * factor
  if (activation.kind == Activation::kGelu) {
    z = x * fused(x * x, splat(0.0713548163f), splat(1.59576912f));
  } else if (activation.kind == Activation::kSigmoid) {
    x = splat(1);
  } else if (activation.kind == Activation::kClamped) {
    const Lanes limit = splat(activation.limit);
    x = minimum(x, limit), z = x * splat(activation.steepness);
    factor = minimum(maximum(factor, splat(0) - limit), limit) + splat(1);
  }
  return x / (splat(1) + exponential(splat(0) - z)) * factor;
}

void activate(const Activation& given, const float* x, const float* factors, int n, float* out) {
  const Activation activation = given;
  const int whole = n / kLanes * kLanes;
  for (int i = 0; i < whole; i += kLanes)
    store(out + i, activated(activation, load(x + i), factors ? load(factors + i) : splat(1)));
  for (int i = whole; i < n; ++i)
    out[i] = first_lane(activated(activation, splat(x[i]), splat(factors ? factors[i] : 1)));
}

void softcap(float* x, int n, float cap) {
  for (int i = 0; i < n; i += kLanes) {
    const Lanes e = exponential(load(x + i) * splat(2 / cap));
    store(x + i, (e - splat(1)) / (e + splat(1)) * splat(cap));
  }
}

void rope(float* __restrict head, const float* cosines, const float* sines, int pairs) {
  float* __restrict second = head + pairs;
  for (int i = 0; i < pairs; ++i) {
    const float a = head[i], b = second[i];
    head[i] = a * cosines[i] - b * sines[i];
    second[i] = b * cosines[i] + a * sines[i];
  }
}

template <int Distance = 1> EDGESPEC_INLINE Lanes butterflies_within(Lanes x) {
  if constexpr (Distance >= kLanes) {
    return x;
  } else {
    float signs[kLanes];
    EDGESPEC_UNROLL
    for (int i = 0; i < kLanes; ++i) signs[i] = i & Distance ? -1.0f : 1.0f;
    return butterflies_within<Distance * 2>(fused(x, load(signs), swapped<Distance>(x)));
  }
}

void hadamard(float* head, int head_dim) {
  const int size = head_dim & -head_dim;
  if (size < kGroup) return;
  const Lanes factor = splat(1.0f / __builtin_sqrtf(float(size)));
  for (int i = 0; i < head_dim; i += kLanes)
    store(head + i, butterflies_within(load(head + i) * factor));
  for (int distance = kLanes; distance < size; distance *= 2) {
    for (int i = 0; i < head_dim; i += kLanes) {
      if (i & distance) continue;
      const Lanes a = load(head + i), b = load(head + i + distance);
      store(head + i, a + b);
      store(head + i + distance, a - b);
    }
  }
}

}  // namespace
}  // namespace edgespec
