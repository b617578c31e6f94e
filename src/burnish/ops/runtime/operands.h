#pragma once

#include <string_view>

#include "burnish/kernels/arguments.h"
#include "burnish/ops/runtime/tensor.h"

/// Validates tensors and converts them to kernel arguments.
namespace burnish::ops {

/// While it is alive, this thread's `matrix` and `data` reject tensors on other devices, whose
/// pointers the kernel could not dereference.
class OperandDeviceGuard {
 public:
  explicit OperandDeviceGuard(at::Device device);
  ~OperandDeviceGuard();
  OperandDeviceGuard(const OperandDeviceGuard&) = delete;
  OperandDeviceGuard& operator=(const OperandDeviceGuard&) = delete;
};

/// Views a 2-D tensor whose rows are contiguous. An undefined tensor gives a null matrix.
kernels::Matrix matrix(const Tensor& tensor);
/// The tensor itself if its rows are contiguous, or else a copy.
Tensor with_dense_rows(const Tensor& tensor);

/// The data of a contiguous tensor, or null for an undefined one.
void* dense_data(const Tensor& tensor, at::ScalarType dtype);
template <class T>
T* data(const Tensor& tensor) {
  return static_cast<T*>(dense_data(tensor, c10::CppTypeToScalarType<T>::value));
}

/// Throws unless the tensor has this shape, where -1 matches any size. An undefined one passes.
void expect_shape(std::string_view what, const Tensor& tensor, at::IntArrayRef shape);
/// Throws unless a defined tensor has the dtype and device of `like`.
void expect_like(std::string_view what, const Tensor& tensor, const Tensor& like);

}  // namespace burnish::ops
