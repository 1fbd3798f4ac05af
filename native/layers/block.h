// A sublayer: a mixer or a feed-forward part. Each kind has a file, which holds its weights and
// its arithmetic.
#pragma once

#include "../model/weights.h"

namespace edgespec {

class Pass;

class Block {
 public:
  virtual ~Block() = default;

  // Adds its update to the stream, [pass.rows][hidden].
  virtual void run(Pass& pass, float* stream) const = 0;
  // Only leaves in the rows' sequences what later tokens need.
  virtual void remember(Pass&, const float* /*stream*/) const {}
  // The same, from keys and values that were computed elsewhere. Returns the end of those it took.
  virtual const float* adopt(Pass&, const float* entries) const { return entries; }
};

struct BlockSite {
  Weights& weights;
  const Shape& model;
  int layer;

  std::string name(const char* part) const { return "layers." + std::to_string(layer) + "." + part; }
};

std::unique_ptr<Block> make_block(const AttentionShape& shape, const BlockSite& site);
std::unique_ptr<Block> make_block(const ConvolutionShape& shape, const BlockSite& site);
std::unique_ptr<Block> make_block(const DeltaShape& shape, const BlockSite& site);
std::unique_ptr<Block> make_block(const DenseShape& shape, const BlockSite& site);
std::unique_ptr<Block> make_block(const ExpertsShape& shape, const BlockSite& site);

}  // namespace edgespec
