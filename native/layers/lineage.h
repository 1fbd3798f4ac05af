// What the recurrent blocks share: the way from a token to those before it.
#pragma once

#include "../cache/sequence.h"

namespace edgespec {

// The records of a node's last ancestors and its own, oldest first, as a convolution takes them.
inline void trace_taps(const Sequence& sequence, const RecurrentCache& cache, int node, int taps,
                       const float** records) {
  for (int tap = taps - 1; tap >= 0; --tap) {
    records[tap] = cache.record(node);
    node = node >= 0 ? sequence.pending()[node].parent : node - 1;
  }
}

}  // namespace edgespec
