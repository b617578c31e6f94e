#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>

#include <vector>

namespace burnish {

using at::Tensor;
using Tensors = std::vector<Tensor>;

namespace ops {

/// A parameter as an op sees it. Backward passes add into `grad` in place.
struct Weight {
  Tensor value;  // undefined if the op is to do without it
  Tensor grad;   // fp32, and undefined while the weight is frozen

  [[nodiscard]] bool trains() const { return grad.defined(); }
};

/// An uninitialised contiguous tensor. On the CPU its memory comes from the pool.
Tensor empty(at::IntArrayRef shape, const at::TensorOptions& options);
Tensor zeros(at::IntArrayRef shape, const at::TensorOptions& options);

/// A copy of host values on a device.
template <class T>
Tensor to_tensor(const std::vector<T>& values, at::Device device) {
  const Tensor host = empty({std::ssize(values)}, c10::CppTypeToScalarType<T>::value);
  std::copy(values.begin(), values.end(), static_cast<T*>(host.data_ptr()));
  return host.to(device);
}

}  // namespace ops
}  // namespace burnish
