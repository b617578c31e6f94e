// The stream and the memory that the kernels share with torch.

#include <c10/core/Allocator.h>
#include <c10/cuda/CUDAStream.h>

#include "burnish/kernels/cuda/host.h"

namespace burnish::kernels::cuda {

cudaStream_t current_stream() { return c10::cuda::getCurrentCUDAStream().stream(); }

std::shared_ptr<float> scratch(int64_t floats) {
  const auto block =
      std::make_shared<c10::DataPtr>(c10::GetAllocator(c10::kCUDA)->allocate(4 * floats));
  return {block, static_cast<float*>(block->get())};
}

}  // namespace burnish::kernels::cuda
