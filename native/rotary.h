// Rotary angles. The system's sine and cosine differ between platforms, so these are our own.
#pragma once

#include <cstdint>

#include "shape.h"

namespace edgespec {

inline void rotary_angles(const Rotary& rotary, int position, float* cosines, float* sines) {
  constexpr double kQuarterTurn = 1.5707963267948966, kRounder = 6755399441055744.0;
  for (size_t i = 0; i < rotary.frequencies.size(); ++i) {
    // Rounded to float32 first, as it was when the model was trained.
    const double angle = float(position) * rotary.frequencies[i];
    const double quarters = (angle / kQuarterTurn + kRounder) - kRounder;
    const double x = angle - quarters * kQuarterTurn;
    double cosine = 1, sine = 1;
    for (int n = 12; n > 0; n -= 2) {
      cosine = 1 - cosine * (x * x) * (1.0 / (n * (n - 1)));
      sine = 1 - sine * (x * x) * (1.0 / (n * (n + 1)));
    }
    sine *= x;
    const double circle[4] = {cosine, -sine, -cosine, sine};
    const int64_t quadrant = int64_t(quarters);
    cosines[i] = float(circle[quadrant & 3]) * rotary.scale;
    sines[i] = float(circle[(quadrant + 3) & 3]) * rotary.scale;
  }
}

}  // namespace edgespec
