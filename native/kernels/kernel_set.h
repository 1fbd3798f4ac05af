// Builds a kernel set from a lanes_*.h and an integer product.
//
// The including file defines `template <int Bits> void multiply_block(block, input, rows, out)`,
// which does out[row][channel] = fma(integer sum * weight scale, input scale, out[row][channel]).
#pragma once

#include "elementwise.h"
#include "prefetch.h"
// These build on elementwise.h.
#include "attention.h"
#include "cache_codec.h"
#include "top.h"

namespace edgespec {
namespace {

// Sums stay in memory, so one sweep over the weights serves any number of rows.
template <int Bits> void multiply_integers(const Product& job) {
  const int rows = job.rows;
  const uint8_t* block = job.panel;
  const ActivationBlock* input = job.quantized;
  float* out = job.out;
  for (int b = job.blocks; b > 0; --b, block += block_bytes(Bits), input += rows) {
    prefetch<block_bytes(Bits)>(block);
    multiply_block<Bits>(block, input, rows, out);
  }
}

template <int Rows = kQueryTile>
void multiply_halves(const uint8_t* block, const float* x, size_t stride, int rows, float* out) {
  constexpr int kRegisters = least(kSpan, kPanel / kLanes);
  for (; rows >= Rows; rows -= Rows, x += Rows * stride, out += Rows * kPanel) {
    for (int start = 0; start < kPanel; start += kRegisters * kLanes) {
      Lanes sums[Rows][kRegisters] = {};
      for (int k = 0; k < kBlock; ++k) {
        EDGESPEC_UNROLL
        for (int i = 0; i < kRegisters; ++i) {
          const Lanes weights = load_half(block + 2 * (k * kPanel + start + i * kLanes));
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
    if (rows > 0) multiply_halves<Rows - 1>(block, x, stride, rows, out);
}

void multiply(const Product& job) {
  std::memset(job.out, 0, sizeof(float) * job.rows * kPanel);
  if (job.bits == 4) return multiply_integers<4>(job);
  if (job.bits == 8) return multiply_integers<8>(job);
  for (int b = 0; b < job.blocks; ++b) {
    const uint8_t* block = job.panel + b * block_bytes(16);
    prefetch<block_bytes(16)>(block);
    multiply_halves(block, job.values + b * kBlock, size_t(job.blocks) * kBlock, job.rows, job.out);
  }
}

float read(const uint8_t* bytes, size_t n) {
  constexpr size_t kStep = 8 * kLine;
  Lanes largest = splat(0);
  for (size_t at = 0; at + kStep <= n; at += kStep) {
    prefetch<kStep>(bytes + at);
    EDGESPEC_UNROLL
    for (size_t i = 0; i < kStep; i += kLine)
      largest = maximum(largest, load(reinterpret_cast<const float*>(bytes + at + i)));
  }
  return lane_max(largest);
}

constexpr Kernels kernel_set(const char* name) {
  return {name, multiply, attend,   quantize,  inverse_rms, normalize, gate,
          softcap, rope,  hadamard, store_key, store_value, top,       read};
}

}  // namespace
}  // namespace edgespec
