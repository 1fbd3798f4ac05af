// Which experts each row of a pass uses, grouped by expert.
#pragma once

#include <algorithm>
#include <vector>

#include "../model/weights.h"
#include "scalar_math.h"

namespace edgespec {

struct Assignment {
  int expert, row;
  float weight;

  bool operator<(const Assignment& other) const {
    return expert != other.expert ? expert < other.expert : row < other.row;
  }
};

// From one row's logits, which it overwrites. Of equals, the first expert wins.
inline void route(const ExpertsShape& shape, float* logits, const Vector& choice_bias, int row,
                  Assignment* chosen) {
  for (int expert = 0, count = 0; expert < shape.count; ++expert) {
    if (shape.sigmoid) logits[expert] = sigmoid_of(logits[expert]);
    const float score = choice_bias.empty() ? logits[expert] : logits[expert] + choice_bias[expert];
    if (count == shape.used && !(score > chosen[count - 1].weight)) continue;
    int rank = count < shape.used ? count++ : count - 1;
    for (; rank > 0 && score > chosen[rank - 1].weight; --rank) chosen[rank] = chosen[rank - 1];
    chosen[rank] = {expert, row, score};
  }
  const auto weight = [&, largest = double(logits[chosen[0].expert])](int expert) {
    return shape.sigmoid ? logits[expert] : exponential_of(logits[expert] - largest);
  };
  double total = !shape.sigmoid ? 0 : shape.normalized ? 1e-6 : 1;
  for (int i = 0; shape.normalized && i < shape.used; ++i) total += weight(chosen[i].expert);
  for (int i = 0; !shape.normalized && !shape.sigmoid && i < shape.count; ++i) total += weight(i);
  for (int i = 0; i < shape.used; ++i)
    chosen[i].weight = float(weight(chosen[i].expert) / std::max(total, 1e-30)) * shape.scale;
}

}  // namespace edgespec
