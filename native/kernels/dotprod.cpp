#include "product_neon.h"

namespace edgespec {
namespace {

template <Packing P> void multiply_integers(const Product& job) { sweep<P, multiply_block<P>>(job); }

}  // namespace
}  // namespace edgespec

#include "kernel_set.h"

namespace edgespec {
extern const Kernels kDotprod = kernel_set("dotprod");
}
