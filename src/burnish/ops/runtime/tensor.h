#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>

#include <vector>

namespace burnish {

using at::Tensor;
using Tensors = std::vector<Tensor>;

namespace ops {

class StochasticRounding;

/// A parameter as an op sees it. Backward passes accumulate into `grad` in place, through
/// gradient.h.
struct Weight {
  Tensor value;  // undefined for an absent optional weight
  Tensor grad;   // undefined while the weight is frozen. A matrix's may be bf16; others are fp32.
  StochasticRounding* rounding = nullptr;  // seeds the rounding of a bf16 gradient

  [[nodiscard]] bool requires_grad() const { return grad.defined(); }
};

/// An uninitialized contiguous tensor. On the CPU its memory comes from the pool.
Tensor empty(at::IntArrayRef shape, const at::TensorOptions& options);
Tensor zeros(at::IntArrayRef shape, const at::TensorOptions& options);

}  // namespace ops
}  // namespace burnish
