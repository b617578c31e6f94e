#include "burnish/ops/runtime/op_test_case.h"

#include <ATen/CPUGeneratorImpl.h>

#include <cmath>

#include "burnish/ops/runtime/autograd.h"

namespace burnish::ops {

RandomInputs::RandomInputs(const OpTestCase& test_case)
    : test_case_(test_case), generator_(at::detail::createCPUGenerator(7)) {}

Tensor RandomInputs::normal_fp32(at::IntArrayRef shape, double stddev) {
  const Tensor drawn = empty(shape, at::kFloat).normal_(0, stddev, generator_);
  return drawn.to(test_case_.input_dtype).to(at::kFloat).to(test_case_.device);
}

Tensor RandomInputs::normal(at::IntArrayRef shape, double stddev) {
  return normal_fp32(shape, stddev).to(test_case_.dtype);
}

Tensor RandomInputs::ids(int64_t count, int64_t below) {
  return empty({count}, at::kLong).random_(below, generator_).to(test_case_.device);
}

Tensor RandomInputs::input(const Tensor& tensor) {
  return inputs_.emplace_back(tensor.requires_grad_());
}

Weight RandomInputs::weight(const Tensor& tensor) {
  return {tensor, weight_grads_.emplace_back(normal_fp32(tensor.sizes(), 0.1))};
}

Dropout RandomInputs::dropout(double probability, int64_t tokens) {
  const Tensor keys = ids(tokens, int64_t{1} << 32) - (int64_t{1} << 31);
  return {probability, keys.to(at::kInt), 0xfedcba98};
}

Tensors RandomInputs::backward_and_collect(Tensors outputs) {
  Tensors upstream;
  for (const Tensor& output : outputs)
    upstream.push_back(normal_fp32(output.sizes()).to(output.dtype()));
  backward(outputs, upstream);
  for (const Tensor& input : inputs_) outputs.push_back(input.grad());
  outputs.insert(outputs.end(), weight_grads_.begin(), weight_grads_.end());
  return outputs;
}

double relative_error(const Tensor& actual, const Tensor& expected) {
  if (actual.sizes() != expected.sizes()) return INFINITY;
  const Tensor wanted = expected.cpu().to(at::kFloat);
  const auto gap = (actual.cpu().to(at::kFloat) - wanted).abs().max().item<double>();
  if (gap == 0) return 0;
  return std::isnan(gap) ? INFINITY : gap / wanted.abs().max().item<double>();
}

double unit_roundoff(at::ScalarType dtype) {
  if (dtype == at::kBFloat16) return 0x1p-8;
  return dtype == at::kHalf ? 0x1p-11 : 0;
}

}  // namespace burnish::ops
