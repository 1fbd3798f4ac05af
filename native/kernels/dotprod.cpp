#include "product_neon.h"
// This builds on the product.
#include "kernel_set.h"

namespace edgespec {
extern const Kernels kDotprod = kernel_set("dotprod");
}
