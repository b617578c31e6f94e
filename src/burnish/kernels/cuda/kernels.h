#pragma once

#include "burnish/kernels/table.h"

namespace burnish::kernels::cuda {

/// The CUDA kernels, or null in a build without them. They run on the current device's current
/// stream, and throw if a launch fails.
const KernelTable* table();

}  // namespace burnish::kernels::cuda
