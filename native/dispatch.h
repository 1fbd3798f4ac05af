// Which kernel sets this build has and this CPU can run.
#pragma once

#include <vector>

#include "kernels/kernels.h"

namespace edgespec {

// Slowest first. The scalar set is always there.
std::vector<const Kernels*> supported_kernels();

}  // namespace edgespec
