// What the two VNNI sets share. The including file defines `dot_bytes` for its width.
#pragma once

#include "sweep.h"

namespace edgespec {
namespace {

constexpr int kDotRegisters = kSumRegisters;

template <Packing P> struct Dot {
  EDGESPEC_INLINE Words start(const ActivationBlock& input, int group) {
    return splat_word(input.starts + start_of(kGrid<P>.zero, group));
  }
  EDGESPEC_INLINE Words add(Words sum, Words levels, Words x) { return dot_bytes(sum, levels, x); }
  // This rounds once, as the second product is exact. Rows share that one.
  EDGESPEC_INLINE Lanes scaled(Words sum, Lanes scale) {
    return fused(as_lanes(sum), scale, scale * splat(-kRounder));
  }
};

}  // namespace
}  // namespace edgespec

#include "product_x86.h"

namespace edgespec {
namespace {

template <Packing P> void multiply_integers(const Product& job) { multiply_in_tiles<P>(job); }

}  // namespace
}  // namespace edgespec
