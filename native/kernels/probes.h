// Loops that measure the machine's two limits: reading memory, and multiplying bytes.
#pragma once

namespace edgespec {
namespace {

// Intel's cores read fastest along one stream that is prefetched, and AMD's along several that are not.
float read(const uint8_t* bytes, size_t n, int streams) {
  constexpr size_t kStep = 8 * kLine;
  Lanes largest = splat(0);
  const auto touch = [&](size_t at) {
    largest = maximum(largest, load(reinterpret_cast<const float*>(bytes + at)));
  };
  if (streams > 1) {
    for (size_t at = 0, each = n / streams; at + kLine <= each; at += kLine)
      for (int stream = 0; stream < streams; ++stream) touch(stream * each + at);
    return lane_max(largest);
  }
  for (size_t at = 0; at + kStep <= n; at += kStep) {
    prefetch<kStep>(bytes + at);
    EDGESPEC_UNROLL
    for (size_t i = 0; i < kStep; i += kLine) touch(at + i);
  }
  return lane_max(largest);
}

struct DotPeak {
  static constexpr int kProducts = 4 * kLanes;

  EDGESPEC_INLINE Words add(Words sum, Words a, Words b) { return dot_bytes(sum, a, b); }
};

template <class Peak> double spin(int rounds) {
  Words sums[kSumRegisters] = {}, a = splat_word(kLevels), b = splat_word(kLevels + 4);
  for (int round = 0; round < rounds; ++round) {
    EDGESPEC_UNROLL
    for (Words& sum : sums) {
      keep_in_register(a);
      sum = Peak::add(sum, a, b);
      keep_in_register(sum);
    }
  }
  return double(rounds) * kSumRegisters * Peak::kProducts;
}

}  // namespace
}  // namespace edgespec
