// The likeliest tokens of a row of logits. Include elementwise.h first.
#pragma once

namespace edgespec {
namespace {

constexpr int kChunk = 64;

EDGESPEC_INLINE float chunk_max(const float* x) {
  Lanes largest = load(x);
  for (int i = kLanes; i < kChunk; i += kLanes) largest = maximum(load(x + i), largest);
  return lane_max(largest);
}

void top(const float* logits, int n, int k, int32_t* ids, float* logprobs) {
  float tail[kChunk];
  const int whole = n / kChunk * kChunk;
  for (int i = 0; i < kChunk; ++i) tail[i] = whole + i < n ? logits[whole + i] : -kInfinity;
  for (int i = 0; i < k; ++i) ids[i] = -1, logprobs[i] = -kInfinity;

  GroupSum sum;  // of exp(logit - reference)
  float reference = -1e30f;
  for (int start = 0; start < n; start += kChunk) {
    const float* chunk = start < whole ? logits + start : tail;
    const float largest = chunk_max(chunk);
    if (largest > logprobs[k - 1]) {
      for (int i = 0; i < kChunk; ++i) {
        if (!(chunk[i] > logprobs[k - 1])) continue;
        int rank = k - 1;
        for (; rank > 0 && chunk[i] > logprobs[rank - 1]; --rank)
          logprobs[rank] = logprobs[rank - 1], ids[rank] = ids[rank - 1];
        logprobs[rank] = chunk[i], ids[rank] = start + i;
      }
    }
    if (largest > reference) {
      const Lanes shrink = exponential(splat(reference - largest));
      for (Lanes& part : sum.parts) part = part * shrink;
      reference = largest;
    }
    if (largest < reference - 16) continue;  // too faint to change the sum
    for (int i = 0; i < kChunk; i += kLanes) {
      Lanes& part = sum.parts[i / kLanes % kGroupRegisters];
      part = part + exponential(load(chunk + i) - splat(reference));
    }
  }
  // Where fewer than k tokens are possible, the lowest ids that are left fill the list.
  for (int id = 0; ids[k - 1] < 0; ++id) {
    int rank = 0;
    while (ids[rank] >= 0 && ids[rank] != id) ++rank;
    ids[rank] = id;
  }
  const float normalizer = reference + __builtin_logf(sum.total());
  for (int i = 0; i < k; ++i) logprobs[i] -= normalizer;
}

}  // namespace
}  // namespace edgespec
