#include "burnish/ops/runtime/tensor.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>

#include "burnish/core/pool.h"

namespace burnish::ops {
namespace {

class PoolAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* data = pool::allocate(bytes);
    return {data, data, &pool::release, at::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

Tensor empty(at::IntArrayRef shape, const at::TensorOptions& options) {
  if (!options.device().is_cpu()) return at::empty(shape, options);
  static auto* allocator = new PoolAllocator;  // tensors may outlive static destructors
  return at::detail::empty_generic(shape, allocator, c10::DispatchKeySet(c10::DispatchKey::CPU),
                                   options.dtype().toScalarType(), std::nullopt);
}

Tensor zeros(at::IntArrayRef shape, const at::TensorOptions& options) {
  return empty(shape, options).zero_();
}

}  // namespace burnish::ops
