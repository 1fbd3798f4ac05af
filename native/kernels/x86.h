// The x86 intrinsics. The kernel check swaps in portable ones, to test sets that the CPU lacks.
#pragma once

#ifdef EDGESPEC_EMULATE_X86
#include "../tests/emulated_x86.h"
#else
#if !defined(__clang__)
// GCC 12 warns about its own AVX-512 headers.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#endif
