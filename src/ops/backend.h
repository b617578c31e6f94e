#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "burnish/kernels/cpu/kernels.h"
#include "burnish/ops/tensor.h"

/// Chooses between an op's kernel and its plain twin, and passes tensors to kernels.
namespace burnish::ops {

/// The kernels for a tensor's device and type, or null where the twins must run.
const kernels::cpu::Kernels* kernels_for(const Tensor& tensor);

/// The CPU kernels in use: the fastest, unless `use_kernels` or BURNISH_KERNELS names others.
const kernels::cpu::Kernels* cpu_kernels();
/// Takes one of `available_kernels`, or "plain" for the twins.
void use_kernels(std::string_view name);
std::vector<std::string> available_kernels();

/// Views a 2-D tensor whose rows are contiguous. An undefined tensor gives a null matrix.
kernels::Matrix matrix(const Tensor& tensor);
/// The tensor itself if its rows are contiguous, or else a copy.
Tensor with_dense_rows(const Tensor& tensor);

/// The data of a contiguous tensor, or null for an undefined one.
void* dense_data(const Tensor& tensor, at::ScalarType type);
template <class T>
T* data(const Tensor& tensor) {
  return static_cast<T*>(dense_data(tensor, c10::CppTypeToScalarType<T>::value));
}

/// Throws unless the tensor has this shape, where -1 matches any size. An undefined one passes.
void expect_shape(std::string_view what, const Tensor& tensor, at::IntArrayRef shape);
/// Throws unless a defined tensor has the type and device of `like`.
void expect_like(std::string_view what, const Tensor& tensor, const Tensor& like);

}  // namespace burnish::ops
