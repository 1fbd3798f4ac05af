#include "dispatch.h"

#if defined(EDGESPEC_HAS_AVX2) && !defined(EDGESPEC_EMULATE_X86)
#include <cpuid.h>
#elif defined(EDGESPEC_HAS_DOTPROD) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(EDGESPEC_HAS_DOTPROD) && defined(_WIN32)
#include <windows.h>
#endif
#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

namespace edgespec {

extern const Kernels kScalar, kAvx2, kAvxVnni, kAvx512Vnni, kDotprod, kI8mm;

namespace {

struct Features {
  bool avx2 = false, avxvnni = false, avx512vnni = false, dotprod = false, i8mm = false;
};

#ifdef __APPLE__
[[maybe_unused]] bool has(const char* name) {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value != 0;
}
#endif

#if defined(EDGESPEC_EMULATE_X86)
Features detect() { return {true, true, true}; }
#elif defined(EDGESPEC_HAS_AVX2)
bool has(unsigned word, unsigned bits) { return (word & bits) == bits; }

Features detect() {
  Features features;
  unsigned a = 0, b = 0, c = 0, d = 0;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C))
    return features;
  unsigned saved_state;  // the registers that the operating system preserves
  __asm__("xgetbv" : "=a"(saved_state), "=d"(d) : "c"(0));
#ifdef __APPLE__
  // macOS starts to preserve AVX-512's registers only when a thread first uses them.
  if (has("hw.optional.avx512f")) saved_state |= 0xe0;
#endif
  if (!has(saved_state, 0x6) || !__get_cpuid_count(7, 0, &a, &b, &c, &d)) return features;
  features.avx2 = has(b, bit_AVX2);
  features.avx512vnni = has(saved_state, 0xe6) && has(c, bit_AVX512VNNI) &&
                        has(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  features.avxvnni =
      features.avx2 && a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && has(a, 1u << 4);
  return features;
}
#elif defined(EDGESPEC_HAS_DOTPROD) && defined(__linux__)
Features detect() {
  // HWCAP_ASIMDDP and HWCAP2_I8MM, which older headers lack. Android reports them too.
  constexpr unsigned long kHasDotprod = 1 << 20, kHasI8mm = 1 << 13;
  Features features;
  features.dotprod = getauxval(AT_HWCAP) & kHasDotprod;
  features.i8mm = getauxval(AT_HWCAP2) & kHasI8mm;
  return features;
}
#elif defined(EDGESPEC_HAS_DOTPROD) && defined(__APPLE__)
Features detect() {
  Features features;
  features.dotprod = has("hw.optional.arm.FEAT_DotProd");
  features.i8mm = has("hw.optional.arm.FEAT_I8MM");
  return features;
}
#elif defined(EDGESPEC_HAS_DOTPROD) && defined(_WIN32)
Features detect() {
  // PF_ARM_V82_DP_ and PF_ARM_V82_I8MM_INSTRUCTIONS_AVAILABLE, which older headers lack.
  constexpr DWORD kHasDotprod = 43, kHasI8mm = 66;
  Features features;
  features.dotprod = IsProcessorFeaturePresent(kHasDotprod);
  features.i8mm = IsProcessorFeaturePresent(kHasI8mm);
  return features;
}
#else
Features detect() { return {}; }
#endif

}  // namespace

std::vector<const Kernels*> supported_kernels() {
  [[maybe_unused]] const Features features = detect();
  std::vector<const Kernels*> sets{&kScalar};
#ifdef EDGESPEC_HAS_AVX2
  if (features.avx2) sets.push_back(&kAvx2);
#endif
#ifdef EDGESPEC_HAS_AVXVNNI
  if (features.avxvnni) sets.push_back(&kAvxVnni);
#endif
#ifdef EDGESPEC_HAS_AVX512VNNI
  if (features.avx512vnni) sets.push_back(&kAvx512Vnni);
#endif
#ifdef EDGESPEC_HAS_DOTPROD
  if (features.dotprod) sets.push_back(&kDotprod);
#endif
#ifdef EDGESPEC_HAS_I8MM
  if (features.dotprod && features.i8mm) sets.push_back(&kI8mm);
#endif
  return sets;
}

}  // namespace edgespec
