#include "burnish/ops/runtime/operands.h"

#include <algorithm>

#include "burnish/core/error.h"

namespace burnish::ops {
namespace {

thread_local std::optional<at::Device> kernel_device;

void* address_of(const Tensor& tensor) {
  if (kernel_device && tensor.device() != *kernel_device) {
    throw_invalid_argument("a kernel on {} got a tensor on {}", kernel_device->str(),
                           tensor.device().str());
  }
  return tensor.data_ptr();
}

kernels::Dtype kernel_dtype(at::ScalarType dtype) {
  if (dtype == at::kFloat) return kernels::Dtype::kF32;
  if (dtype == at::kBFloat16) return kernels::Dtype::kBf16;
  expect(dtype == at::kHalf, "no kernel supports {}", c10::toString(dtype));
  return kernels::Dtype::kF16;
}

}  // namespace

OperandDeviceGuard::OperandDeviceGuard(at::Device device) { kernel_device = device; }

OperandDeviceGuard::~OperandDeviceGuard() { kernel_device.reset(); }

kernels::Matrix matrix(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  if (tensor.dim() != 2 || (tensor.stride(1) != 1 && tensor.size(1) > 1 && tensor.size(0) > 0)) {
    throw_invalid_argument("a kernel needs contiguous rows, but got shape {} and strides {}",
                           format_shape(tensor.sizes()), format_shape(tensor.strides()));
  }
  return {address_of(tensor), kernel_dtype(tensor.scalar_type()), tensor.stride(0)};
}

Tensor with_dense_rows(const Tensor& tensor) {
  return !tensor.defined() || tensor.stride(-1) == 1 ? tensor : tensor.contiguous();
}

void* dense_data(const Tensor& tensor, at::ScalarType dtype) {
  if (!tensor.defined()) return nullptr;
  if (!tensor.is_contiguous() || tensor.scalar_type() != dtype) {
    throw_invalid_argument("a kernel needs a contiguous {} tensor, but got {} with strides {}",
                           c10::toString(dtype), c10::toString(tensor.scalar_type()),
                           format_shape(tensor.strides()));
  }
  return address_of(tensor);
}

void expect_shape(std::string_view what, const Tensor& tensor, at::IntArrayRef shape) {
  if (!tensor.defined()) return;
  const auto fits = [](int64_t size, int64_t expected) {
    return expected == -1 || size == expected;
  };
  if (std::ranges::equal(tensor.sizes(), shape, fits)) return;
  throw_invalid_argument("{}: expected shape {}, but got {}", what, format_shape(shape),
                         format_shape(tensor.sizes()));
}

void expect_like(std::string_view what, const Tensor& tensor, const Tensor& like) {
  if (!tensor.defined()) return;
  if (tensor.scalar_type() == like.scalar_type() && tensor.device() == like.device()) return;
  throw_invalid_argument("{}: expected {} on {}, but got {} on {}", what,
                         c10::toString(like.scalar_type()), like.device().str(),
                         c10::toString(tensor.scalar_type()), tensor.device().str());
}

}  // namespace burnish::ops
