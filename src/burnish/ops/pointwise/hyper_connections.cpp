#include "burnish/ops/pointwise/hyper_connections.h"

#include <ATen/ops/bmm.h>

#include "burnish/ops/linear/gemm.h"
#include "burnish/ops/runtime/autograd.h"

namespace burnish::ops {
namespace {

Tensor split_streams(const Tensor& rows, int64_t count) {
  return rows.tensor_data().contiguous().unflatten(1, {count, -1});
}

/// A small matmul for each token.
Tensor bmm_per_token(const Tensor& a, const Tensor& b) {
  Tensor out = empty({a.size(0), a.size(1), b.size(2)}, a.options());
  return at::bmm_out(out, a, b);
}

Tensor grad_or_zeros(const Tensor& grad, const Tensor& streams) {
  return grad.defined() ? grad.contiguous() : zeros(streams.sizes(), streams.options()).flatten(1);
}

}  // namespace

StreamsOutput project_streams(const Tensor& streams, const Weight& weight, double eps) {
  const Tensor x = streams.tensor_data();
  const int64_t cols = x.size(1);
  const Tensor factors = x.norm(2, {1}, true).square_().div_(cols).add_(eps).rsqrt_();
  const Tensor values = gemm(x, weight.value.view({-1, cols}).t()).mul_(factors);
  const Tensors out =
      record({streams}, {x, values}, weight.requires_grad(), [=](const Tensors& grads) {
        const Tensor grad = grad_or_zeros(grads[0], x);
        const Tensor scaled = grads[1] * factors;
        if (weight.requires_grad())
          gemm_into(weight.grad.view({-1, cols}), scaled.t(), x, {.accumulate = true});
        gemm_into(grad, scaled, weight.value.view({-1, cols}), {.accumulate = true});
        return Tensors{grad.addcmul_(x, (scaled * values).sum(1, true) * factors / -cols)};
      });
  return {out[0], out[1]};
}

StreamsOutput read_streams(const Tensor& streams, const Tensor& coefficients) {
  const Tensor x = split_streams(streams, coefficients.size(1));
  const Tensor weights = coefficients.tensor_data().contiguous();
  const Tensors out = record({streams, coefficients},
                             {x.flatten(1), bmm_per_token(weights.unsqueeze(1), x).flatten(1)},
                             false, [=](const Tensors& grads) {
                               const Tensor grad = grad_or_zeros(grads[0], x);
                               const Tensor from_sum = split_streams(grads[1], 1);
                               grad.view_as(x).addcmul_(weights.unsqueeze(2), from_sum);
                               return Tensors{grad, bmm_per_token(from_sum, x.mT()).flatten(1)};
                             });
  return {out[0], out[1]};
}

Tensor write_streams(const Tensor& streams, const Tensor& mixing, const Tensor& coefficients,
                     const Tensor& x) {
  const Tensor old = split_streams(streams, coefficients.size(1));
  const Tensor matrices = mixing.tensor_data().contiguous();
  const Tensor weights = split_streams(coefficients, coefficients.size(1));
  const Tensor added = split_streams(x, 1);
  const Tensor out = bmm_per_token(matrices, old).addcmul_(weights, added.to(at::kFloat));
  return record(
      {streams, mixing, coefficients, x}, {out.flatten(1)}, false, [=](const Tensors& grads) {
        const Tensor grad = split_streams(grads[0], old.size(1));
        return Tensors{bmm_per_token(matrices.mT(), grad).flatten(1), bmm_per_token(grad, old.mT()),
                       bmm_per_token(added.to(at::kFloat), grad.mT()).flatten(1),
                       bmm_per_token(weights.mT(), grad).flatten(1).to(added.dtype())};
      })[0];
}

}  // namespace burnish::ops
