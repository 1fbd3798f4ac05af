#include "lanes_avx2.h"

namespace edgespec {
namespace {

EDGESPEC_INLINE Words dot_bytes(Words sum, Words a, Words b) {
  return Words(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(a), __m256i(b)));
}

}  // namespace
}  // namespace edgespec

#include "vnni.h"
// This builds on the product.
#include "kernel_set.h"

namespace edgespec {
extern const Kernels kAvxVnni = kernel_set("avxvnni");
}
