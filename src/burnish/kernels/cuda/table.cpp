#include "burnish/kernels/cuda/host.h"
#include "burnish/kernels/cuda/kernels.h"

namespace burnish::kernels::cuda {

const KernelTable* table() {
  static constexpr KernelTable kTable{.name = "cuda",
                                      BURNISH_CPU_AND_CUDA_KERNELS(BURNISH_KERNEL_ENTRY)};
  return &kTable;
}

}  // namespace burnish::kernels::cuda
