// Functions of one number. The system's differ between platforms, so these are our own.
#pragma once

#include <cmath>

namespace edgespec {

constexpr double kLogOfTwo = 0.6931471805599453;

// Exactly zero below -60, so that nothing goes subnormal.
inline double exponential_of(double x) {
  if (!(x > -60)) return 0;
  if (x > 80) x = 80;
  const int twos = int(x * (1 / kLogOfTwo) + (x < 0 ? -0.5 : 0.5));
  const double rest = x - twos * kLogOfTwo;
  double series = 1;
  for (int n = 9; n > 0; --n) series = 1 + series * (rest * (1.0 / n));
  return std::ldexp(series, twos);
}

// Of a finite number from 1 up.
inline double logarithm_of(double x) {
  int twos = 0;
  double near_one = std::frexp(x, &twos);
  if (near_one < 0.75) near_one *= 2, --twos;
  const double z = (near_one - 1) / (near_one + 1);
  double series = 0;
  for (int n = 13; n > 0; n -= 2) series = 1.0 / n + series * (z * z);
  return twos * kLogOfTwo + 2 * z * series;
}

inline float sigmoid_of(float x) { return float(1 / (1 + exponential_of(-x))); }
inline double softplus_of(float x) { return x > 20 ? x : logarithm_of(1 + exponential_of(x)); }

}  // namespace edgespec
