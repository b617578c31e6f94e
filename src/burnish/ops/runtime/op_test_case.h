#pragma once

#include <ATen/core/Generator.h>

#include "burnish/ops/pointwise/dropout.h"
#include "burnish/ops/runtime/tensor.h"

/// Seeded inputs for comparing a kernel with its reference implementation.
namespace burnish::ops {

/// One run of an op. Inputs are rounded to `input_dtype`, so that an fp32 reference gets exactly
/// the values that a low-precision kernel got.
struct OpTestCase {
  at::ScalarType input_dtype;
  at::ScalarType dtype;
  bool reference;
  at::Device device = at::kCPU;
};

/// Random inputs that are the same on every device. It tracks those that get gradients.
class RandomInputs {
 public:
  explicit RandomInputs(const OpTestCase& test_case);

  [[nodiscard]] const OpTestCase& test_case() const { return test_case_; }

  /// Normally distributed, in fp32 and in the test case's dtype.
  Tensor normal_fp32(at::IntArrayRef shape, double stddev = 1);
  Tensor normal(at::IntArrayRef shape, double stddev = 1);
  Tensor ids(int64_t count, int64_t below);
  Tensor input(const Tensor& tensor);
  /// Its gradient starts non-zero, to check that ops accumulate into it.
  Weight weight(const Tensor& tensor);
  Dropout dropout(double probability, int64_t tokens);

  /// Backpropagates random gradients, and returns the outputs and all gradients.
  Tensors backward_and_collect(Tensors outputs);

 private:
  OpTestCase test_case_;
  at::Generator generator_;
  Tensors inputs_;
  Tensors weight_grads_;
};

/// max |actual - expected| / max |expected|. NaN or a shape mismatch gives infinity.
double relative_error(const Tensor& actual, const Tensor& expected);

/// The largest relative error of one rounding to `dtype`. For fp32 it is 0.
double unit_roundoff(at::ScalarType dtype);

}  // namespace burnish::ops
