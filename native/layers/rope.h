// Rope's angles. The system's sine and cosine differ between platforms, so these are our own.
#pragma once

#include <cstdint>

#include "../model/shape.h"

namespace edgespec {

inline void rope_angles(const Rope& rope, int position, float* cosines, float* sines) {
  constexpr double kQuarterTurn = 1.5707963267948966, kRounder = 6755399441055744.0;
  for (size_t i = 0; i < rope.frequencies.size(); ++i) {
    // Rounded to float32 first, as it was when the model was trained.
    const double angle = float(position) * rope.frequencies[i];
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
    cosines[i] = float(circle[quadrant & 3]) * rope.scale;
    sines[i] = float(circle[(quadrant + 3) & 3]) * rope.scale;
  }
}

// Each position's entry is its cosines, and then its sines.
class RopeAngles {
 public:
  explicit RopeAngles(const std::vector<Rope>& ropes)
      : ropes_(ropes), rows_(ropes.size()), tables_(ropes.size()) {}

  void clear_rows() {
    for (std::vector<float>& rows : rows_) rows.clear();
  }
  void add_row(int position) {
    for (size_t rope = 0; rope < ropes_.size(); ++rope) append(rope, position, rows_[rope]);
  }
  const float* of_row(int rope, int row) const { return rows_[rope].data() + row * width(rope); }

  // All positions from 0 on, which only layers with a key bias need.
  void extend_table(int rope, int positions) {
    std::vector<float>& table = tables_[rope];
    while (table.size() < positions * width(rope)) append(rope, int(table.size() / width(rope)), table);
  }
  const float* table(int rope) const { return tables_[rope].data(); }

 private:
  size_t width(size_t rope) const { return 2 * ropes_[rope].frequencies.size(); }
  void append(size_t rope, int position, std::vector<float>& angles) const {
    angles.resize(angles.size() + width(rope));
    float* cosines = angles.data() + angles.size() - width(rope);
    rope_angles(ropes_[rope], position, cosines, cosines + width(rope) / 2);
  }

  const std::vector<Rope>& ropes_;
  std::vector<std::vector<float>> rows_, tables_;
};

}  // namespace edgespec
