#include "lanes_avx512.h"

namespace edgespec {
namespace {

EDGESPEC_INLINE Words dot_bytes(Words sum, Words a, Words b) {
  return Words(_mm512_dpbusd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}

}  // namespace
}  // namespace edgespec

#include "vnni.h"
// This builds on the product.
#include "kernel_set.h"

namespace edgespec {
extern const Kernels kAvx512Vnni = kernel_set("avx512vnni");
}
