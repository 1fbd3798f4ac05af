// The gated feed-forward network: down(activation(gate(x)) * up(x)).
#pragma once

#include "../pass.h"
#include "block.h"

namespace edgespec {

class FeedForward {
 public:
  FeedForward(const DenseShape& shape, const BlockSite& site);

  // Adds its output to `sums`, [rows][hidden], normalised if there is a norm.
  void add_to(float* sums, Pass& pass, const Activations& input, const Vector& out_norm) const;

 private:
  const DenseShape& shape_;
  Matrix gate_, up_, down_;
};

}  // namespace edgespec
