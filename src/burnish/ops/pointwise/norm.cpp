#include "burnish/ops/pointwise/norm.h"

#include <ATen/ops/cat.h>

#include "burnish/core/error.h"
#include "burnish/ops/runtime/autograd.h"
#include "burnish/ops/runtime/dispatch.h"

namespace burnish::ops {
namespace {

/// Normalises each run of the weight's width.
Tensor norm_plain(const Tensor& x, const NormWeights& weights, at::ScalarType type) {
  Tensor runs = x.to(at::kFloat).unflatten(1, {-1, weights.weight.value.numel()});
  if (weights.subtract_mean) runs = runs - runs.mean(-1, true);
  Tensor y = runs * (runs.square().mean(-1, true) + weights.eps).rsqrt() * leaf(weights.weight);
  if (weights.bias.value.defined()) y = y + leaf(weights.bias);
  return y.flatten(1).to(type);
}

Tensors split_heads(const Tensor& qkv, int64_t heads, const NormWeights& query) {
  const int64_t queries = heads * query.weight.value.numel();
  const int64_t keys = (qkv.size(1) - queries) / 2;
  return qkv.split_with_sizes({queries, keys, keys}, 1);
}

}  // namespace

NormOutput add_norm_reference(const Tensor& stream, const Tensor& delta, const NormWeights& weights,
                              at::ScalarType type) {
  const Tensor sum = delta.defined() ? stream + delta : stream;
  return {sum, norm_plain(sum, weights, type)};
}

Tensor qk_norm_reference(const Tensor& qkv, int64_t heads, const NormWeights& query,
                         const NormWeights& key) {
  const Tensors parts = split_heads(qkv, heads, query);
  const at::ScalarType type = qkv.scalar_type();
  return at::cat({norm_plain(parts[0], query, type), norm_plain(parts[1], key, type), parts[2]}, 1);
}

namespace {

bool trains(const NormWeights& weights) {
  return weights.weight.requires_grad() || weights.bias.requires_grad();
}

kernels::NormShape shape_of(const Tensor& x, const NormWeights& weights) {
  const int64_t width = weights.weight.value.numel();
  expect(width > 0 && x.size(1) % width == 0, "norm: rows of {} do not divide into runs of {}",
         x.size(1), width);
  expect_shape("norm: bias", weights.bias.value, {width});
  return {x.size(0), x.size(1) / width, width, weights.subtract_mean,
          static_cast<float>(weights.eps)};
}

/// Fills `out`, and returns the statistics that the backward pass needs.
Tensor normalise(const Tensor& stream, const Tensor& delta, const NormWeights& weights,
                 const NormOutput& out) {
  const kernels::NormShape shape = shape_of(stream, weights);
  Tensor statistics = empty({shape.rows, shape.groups, 2}, stream.options().dtype(at::kFloat));
  KernelGuard(stream)->norm({.shape = shape,
                             .residual = matrix(stream),
                             .delta = matrix(delta),
                             .weight = data<float>(weights.weight.value),
                             .bias = data<float>(weights.bias.value),
                             .sum = matrix(out.sum),
                             .y = matrix(out.y),
                             .statistics = data<float>(statistics)});
  return statistics;
}

void normalise_grad(const Tensor& sum, const Tensor& statistics, const NormWeights& weights,
                    const NormOutput& grads, const Tensor& grad_stream, const Tensor& grad_delta) {
  KernelGuard(sum)->norm_grad({.shape = shape_of(sum, weights),
                               .sum = matrix(sum),
                               .weight = data<float>(weights.weight.value),
                               .statistics = data<float>(statistics),
                               .grad_y = matrix(grads.y),
                               .grad_sum = matrix(grads.sum),
                               .grad_residual = matrix(grad_stream),
                               .grad_delta = matrix(grad_delta),
                               .grad_weight = data<float>(weights.weight.grad),
                               .grad_bias = data<float>(weights.bias.grad)});
}

}  // namespace

NormForward add_norm_forward(const Tensor& stream, const Tensor& delta, const NormWeights& weights,
                             at::ScalarType type) {
  const Tensor input = with_dense_rows(stream);
  const NormOutput out{delta.defined() ? empty(stream.sizes(), stream.options()) : input,
                       empty(stream.sizes(), stream.options().dtype(type))};
  expect_like("add_norm: delta", delta, out.y);
  return {out, normalise(input, with_dense_rows(delta), weights, out)};
}

Tensors add_norm_backward(const Tensor& sum, const Tensor& statistics, const NormWeights& weights,
                          const NormOutput& grads, bool for_delta) {
  const Tensor grad_stream = empty(sum.sizes(), sum.options());
  const Tensor grad_delta = for_delta ? empty(sum.sizes(), grads.y.options()) : Tensor();
  normalise_grad(with_dense_rows(sum), statistics, weights,
                 {with_dense_rows(grads.sum), with_dense_rows(grads.y)}, grad_stream, grad_delta);
  return {grad_stream, grad_delta};
}

NormOutput add_norm(const Tensor& stream, const Tensor& delta, const NormWeights& weights,
                    at::ScalarType type) {
  expect_shape("add_norm: stream", stream, {-1, weights.weight.value.numel()});
  expect_shape("add_norm: delta", delta, stream.sizes());
  expect(stream.scalar_type() == at::kFloat || stream.scalar_type() == type,
         "add_norm: the stream must be fp32 or {}", c10::toString(type));
  if (!has_fused_kernel(Op::kNorm, stream.device(), type)) {
    // Recomputed, so that the twin saves no more than the kernel, which the memory plan counts on.
    const Tensor sum = delta.defined() ? stream + delta : stream;
    return {sum, recompute({sum}, [=](const Tensors& in) {
              return Tensors{norm_plain(in[0], weights, type)};
            })[0]};
  }

  const NormForward pass = add_norm_forward(stream.tensor_data(), delta, weights, type);
  auto backward = [sum = pass.out.sum, statistics = pass.statistics, weights, type,
                   narrower =
                       delta.defined() && type != stream.scalar_type()](const Tensors& grads) {
    const Tensor grad_y =
        grads[1].defined() ? grads[1] : zeros(sum.sizes(), sum.options().dtype(type));
    const Tensors in = add_norm_backward(sum, statistics, weights, {grads[0], grad_y}, narrower);
    return Tensors{in[0], in[narrower ? 1 : 0]};
  };
  const Tensors out =
      record({stream, delta}, {pass.out.sum, pass.out.y}, trains(weights), std::move(backward));
  return {out[0], out[1]};
}

Tensor qk_norm(const Tensor& qkv, int64_t heads, const NormWeights& query, const NormWeights& key) {
  if (!has_fused_kernel(Op::kNorm, qkv)) {
    return recompute({qkv}, [=](const Tensors& in) {
      return Tensors{qk_norm_reference(in[0], heads, query, key)};
    })[0];
  }
  const Tensors in = split_heads(with_dense_rows(qkv.tensor_data()), heads, query);
  const Tensor y = empty(qkv.sizes(), qkv.options());
  const Tensors out = split_heads(y, heads, query);
  const Tensors statistics{normalise(in[0], {}, query, {.y = out[0]}),
                           normalise(in[1], {}, key, {.y = out[1]})};
  out[2].copy_(in[2]);
  auto backward = [in, statistics, heads, query, key](const Tensors& grads) {
    const Tensor grad_qkv = empty(grads[0].sizes(), grads[0].options());
    const Tensors from = split_heads(with_dense_rows(grads[0]), heads, query);
    const Tensors to = split_heads(grad_qkv, heads, query);
    normalise_grad(in[0], statistics[0], query, {.y = from[0]}, to[0], {});
    normalise_grad(in[1], statistics[1], key, {.y = from[1]}, to[1], {});
    to[2].copy_(from[2]);
    return Tensors{grad_qkv};
  };
  return record({qkv}, {y}, trains(query) || trains(key), std::move(backward))[0];
}

}  // namespace burnish::ops
