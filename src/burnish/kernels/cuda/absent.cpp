// Replaces the rest of this folder in a build without CUDA.

#include "burnish/kernels/cuda/kernels.h"

namespace burnish::kernels::cuda {

const KernelTable* table() { return nullptr; }

}  // namespace burnish::kernels::cuda
