// Asks for a forward stream of weights early enough that reading overlaps with computing.
#pragma once

namespace edgespec {
namespace {

constexpr uintptr_t kMemoryPage = 4096;

// Addresses are integers here, since they may lie past the end of the weights.
template <int Locality> EDGESPEC_INLINE void fetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, Locality);
}

// Call it for each run of `Bytes` as the stream reaches it.
template <size_t Bytes> EDGESPEC_INLINE void prefetch(const uint8_t* run) {
  const auto at = reinterpret_cast<uintptr_t>(run);
#ifdef __x86_64__
  // An x86 core's own prefetcher has more reads in flight than software may, but it stops at each
  // page's end. Creeping through the first lines of several pages keeps it going in them all.
  constexpr int kPages = 6, kSlowdown = 16, kLocality = 3;
  const uintptr_t creeping = at - at % kMemoryPage + at % kMemoryPage / kSlowdown;
  EDGESPEC_UNROLL
  for (int i = 0; i < kPages; ++i)
    fetch<2>(creeping + (kPages + 1 - i) * kMemoryPage + i * kMemoryPage / kSlowdown);
#else
  constexpr int kLocality = 2;
#endif
  EDGESPEC_UNROLL
  for (size_t i = 0; i < Bytes; i += kLine) fetch<kLocality>(at + kMemoryPage + i);
}

}  // namespace
}  // namespace edgespec
