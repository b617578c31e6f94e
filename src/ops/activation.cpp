#include "burnish/ops/activation.h"

#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>

#include "burnish/core/error.h"
#include "burnish/ops/autograd.h"
#include "burnish/ops/backend.h"

namespace burnish::ops {

Tensor activation_plain(const Tensor& x, Activation function, bool gated) {
  const auto apply = [function](const Tensor& value) {
    if (function == Activation::kSilu) return at::silu(value);
    if (function == Activation::kRelu) return value.relu();
    return at::gelu(value, function == Activation::kGeluTanh ? "tanh" : "none");
  };
  const Tensors parts = x.to(at::kFloat).chunk(gated ? 2 : 1, 1);
  return (gated ? apply(parts[0]) * parts[1] : apply(parts[0])).to(x.dtype());
}

Tensor activation(const Tensor& x, Activation function, bool gated) {
  expect_shape("activation: x", x, {-1, -1});
  expect(!gated || x.size(1) % 2 == 0, "activation: rows of {} have no two halves", x.size(1));
  if (kernels_for(x) == nullptr) return activation_plain(x, function, gated);
  const Tensor input = with_dense_rows(x.tensor_data());
  const int64_t width = gated ? x.size(1) / 2 : x.size(1);
  const auto run = [=](const Tensor& grad_y) {
    const Tensor out =
        empty({input.size(0), grad_y.defined() ? input.size(1) : width}, input.options());
    kernels_for(input)->activation(
        {function, gated, input.size(0), width, matrix(input), matrix(grad_y), matrix(out)});
    return Tensors{out};
  };
  return record({x}, run({}), false,
                [run](const Tensors& grads) { return run(with_dense_rows(grads[0])); })[0];
}

}  // namespace burnish::ops
