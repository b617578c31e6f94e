#pragma once

#include <ATen/core/Generator.h>

#include "burnish/ops/pointwise/dropout.h"
#include "burnish/ops/runtime/tensor.h"

/// Runs an op on seeded inputs, to compare a kernel with its twin.
namespace burnish::ops {

/// Inputs are always drawn at `precision`, so that a twin working in fp32 gets the very values that
/// a narrower kernel got.
struct OpTestCase {
  at::ScalarType input_dtype;
  at::ScalarType dtype;
  bool reference;
  at::Device device = at::kCPU;
};

/// A trial's inputs, the same on every device. It remembers those that get gradients.
class RandomInputs {
 public:
  explicit RandomInputs(const OpTestCase& trial);

  /// Normally distributed, in fp32 and in the trial's type.
  Tensor normal_fp32(at::IntArrayRef shape, double spread = 1);
  Tensor normal(at::IntArrayRef shape, double spread = 1);
  Tensor ids(int64_t count, int64_t below);
  Tensor input(const Tensor& tensor);
  /// Its gradient starts from something, to show that it is added to.
  Weight weight(const Tensor& tensor);
  Dropout dropout(double probability, int64_t tokens);

  /// Sends random gradients back, and returns the outputs and all gradients.
  Tensors backward_and_collect(Tensors outputs);

 private:
  OpTestCase test_case_;
  at::Generator generator_;
  Tensors inputs_;
  Tensors weight_grads_;
};

/// The largest difference over the largest expected element. NaN or another shape gives infinity.
double relative_error(const Tensor& actual, const Tensor& expected);

/// The most that one rounding to `type` is off by, as a share of the value. For fp32 it is 0.
double unit_roundoff(at::ScalarType type);

}  // namespace burnish::ops
