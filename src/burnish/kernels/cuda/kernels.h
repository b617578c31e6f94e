#pragma once

#include "burnish/kernels/table.h"

namespace burnish::kernels::cuda {

/// The CUDA kernels, or null in a build without them. They are queued on the current stream of the
/// current device, and throw if a launch is refused.
const KernelTable* table();

}  // namespace burnish::kernels::cuda
