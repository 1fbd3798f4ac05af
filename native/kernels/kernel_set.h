// Builds a kernel set from a lanes_*.h and an integer product.
//
// The including file defines `template <Packing P> void multiply_integers(const Product&)`, whose
// `out` starts at zero. For each group of each block in turn, it does
//   out[row][channel] = fma(integer sum * weight scale, input scale, out[row][channel]),
// and then, where there are offsets,
//   out[row][channel] = fma(offset, input sum, out[row][channel]).
// Sums stay in memory, so one sweep over the weights serves any number of rows.
#pragma once

#include "sweep.h"
// These build on it.
#include "attention.h"
#include "cache_codec.h"
#include "probes.h"
#include "recurrence.h"
#include "top.h"

namespace edgespec {
namespace {

template <Packing P, int Rows = kSumRegisters / 4>
void multiply_floats(const uint8_t* block, const float* x, size_t stride, int rows, float* out) {
  constexpr int kRegisters = least(4, kPanel / kLanes);
  for (; rows >= Rows; rows -= Rows, x += Rows * stride, out += Rows * kPanel) {
    for (int start = 0; start < kPanel; start += kRegisters * kLanes) {
      Lanes sums[Rows][kRegisters] = {};
      for (int k = 0; k < kBlock; ++k) {
        EDGESPEC_UNROLL
        for (int i = 0; i < kRegisters; ++i) {
          const Lanes weights = floats_at<P>(block, start + i * kLanes, k);
          EDGESPEC_UNROLL
          for (int r = 0; r < Rows; ++r)
            sums[r][i] = fused(splat(x[r * stride + k]), weights, sums[r][i]);
        }
      }
      EDGESPEC_UNROLL
      for (int r = 0; r < Rows; ++r) {
        EDGESPEC_UNROLL
        for (int i = 0; i < kRegisters; ++i) {
          float* total = out + r * kPanel + start + i * kLanes;
          store(total, load(total) + sums[r][i]);
        }
      }
    }
  }
  if constexpr (Rows > 1)
    if (rows > 0) multiply_floats<P, Rows - 1>(block, x, stride, rows, out);
}

void multiply(const Product& job) {
  std::memset(job.out, 0, sizeof(float) * job.rows * kPanel);
  with_packing(job.packing, [&](auto tag) {
    constexpr Packing P = decltype(tag)::value;
    if constexpr (kGrid<P>.bits) {
      multiply_integers<P>(job);
    } else {
      for (int b = 0; b < job.blocks; ++b) {
        const uint8_t* block = job.panel + b * unit_bytes(kGrid<P>);
        prefetch<unit_bytes(kGrid<P>)>(block);
        multiply_floats<P>(block, job.values + b * kBlock, size_t(job.blocks) * kBlock, job.rows,
                           job.out);
      }
    }
  });
}

template <class Starts = WideStarts, class Peak = DotPeak>
constexpr Kernels kernel_set(const char* name) {
  return {name, multiply, attend, quantize<Starts>, inverse_rms, normalize, dot, activate, convolve,
          read_state, advance_state, softcap, rope, hadamard, store_key, store_value, top, read, spin<Peak>};
}

}  // namespace
}  // namespace edgespec
