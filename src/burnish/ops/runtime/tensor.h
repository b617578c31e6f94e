#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>

#include <vector>

namespace burnish {

using at::Tensor;
using Tensors = std::vector<Tensor>;

namespace ops {

class StochasticRounding;

/// A parameter as an op sees it. Backward passes add into `grad` in place, through ops/gradient.h.
struct Weight {
  Tensor value;  // undefined if the op is to do without it
  Tensor grad;   // undefined while the weight is frozen. A matrix's may be bf16; others are fp32.
  StochasticRounding* rounding = nullptr;  // has a bf16 gradient rounded at random

  [[nodiscard]] bool requires_grad() const { return grad.defined(); }
};

/// An uninitialised contiguous tensor. On the CPU its memory comes from the pool.
Tensor empty(at::IntArrayRef shape, const at::TensorOptions& options);
Tensor zeros(at::IntArrayRef shape, const at::TensorOptions& options);

}  // namespace ops
}  // namespace burnish
