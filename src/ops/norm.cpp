#include "burnish/ops/norm.h"

#include <ATen/ops/cat.h>

#include "burnish/core/error.h"
#include "burnish/ops/autograd.h"
#include "burnish/ops/backend.h"

namespace burnish::ops {
namespace {

/// Normalises each run of the weight's width.
Tensor norm_plain(const Tensor& x, const NormWeights& weights, at::ScalarType type) {
  Tensor runs = x.to(at::kFloat).unflatten(1, {-1, weights.weight.value.numel()});
  if (weights.centred) runs = runs - runs.mean(-1, true);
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

Normed add_norm_plain(const Tensor& stream, const Tensor& delta, const NormWeights& weights,
                      at::ScalarType type) {
  const Tensor sum = delta.defined() ? stream + delta : stream;
  return {sum, norm_plain(sum, weights, type)};
}

Tensor head_norm_plain(const Tensor& qkv, int64_t heads, const NormWeights& query,
                       const NormWeights& key) {
  const Tensors parts = split_heads(qkv, heads, query);
  const at::ScalarType type = qkv.scalar_type();
  return at::cat({norm_plain(parts[0], query, type), norm_plain(parts[1], key, type), parts[2]}, 1);
}

namespace {

bool trains(const NormWeights& weights) { return weights.weight.trains() || weights.bias.trains(); }

kernels::NormShape shape_of(const Tensor& x, const NormWeights& weights) {
  const int64_t width = weights.weight.value.numel();
  expect(width > 0 && x.size(1) % width == 0, "norm: rows of {} do not divide into runs of {}",
         x.size(1), width);
  expect_shape("norm: bias", weights.bias.value, {width});
  return {x.size(0), x.size(1) / width, width, weights.centred, static_cast<float>(weights.eps)};
}

/// Fills `out`, and returns the statistics that the backward pass needs.
Tensor normalise(const Tensor& stream, const Tensor& delta, const NormWeights& weights,
                 const Normed& out) {
  const kernels::NormShape shape = shape_of(stream, weights);
  Tensor statistics = empty({shape.rows, shape.groups, 2}, stream.options().dtype(at::kFloat));
  kernels_for(stream)->norm({.shape = shape,
                             .stream = matrix(stream),
                             .delta = matrix(delta),
                             .weight = data<float>(weights.weight.value),
                             .bias = data<float>(weights.bias.value),
                             .sum = matrix(out.sum),
                             .y = matrix(out.y),
                             .statistics = data<float>(statistics)});
  return statistics;
}

void normalise_grad(const Tensor& sum, const Tensor& statistics, const NormWeights& weights,
                    const Normed& grads, const Tensor& grad_stream, const Tensor& grad_delta) {
  kernels_for(sum)->norm_grad({.shape = shape_of(sum, weights),
                               .sum = matrix(sum),
                               .weight = data<float>(weights.weight.value),
                               .statistics = data<float>(statistics),
                               .grad_y = matrix(grads.y),
                               .grad_sum = matrix(grads.sum),
                               .grad_stream = matrix(grad_stream),
                               .grad_delta = matrix(grad_delta),
                               .grad_weight = data<float>(weights.weight.grad),
                               .grad_bias = data<float>(weights.bias.grad)});
}

}  // namespace

Normed add_norm(const Tensor& stream, const Tensor& delta, const NormWeights& weights,
                at::ScalarType type) {
  expect_shape("add_norm: stream", stream, {-1, weights.weight.value.numel()});
  expect_shape("add_norm: delta", delta, stream.sizes());
  expect(stream.scalar_type() == at::kFloat || stream.scalar_type() == type,
         "add_norm: the stream must be fp32 or {}", c10::toString(type));
  const Tensor y = empty(stream.sizes(), stream.options().dtype(type));
  expect_like("add_norm: delta", delta, y);
  if (kernels_for(y) == nullptr) return add_norm_plain(stream, delta, weights, type);

  const Tensor input = with_dense_rows(stream.tensor_data());
  const Tensor sum = delta.defined() ? empty(stream.sizes(), stream.options()) : input;
  const Tensor statistics = normalise(input, with_dense_rows(delta), weights, {sum, y});
  auto backward = [sum, statistics, weights, type,
                   has_delta = delta.defined()](const Tensors& grads) {
    const auto narrow = sum.options().dtype(type);
    const Tensor grad_y =
        grads[1].defined() ? with_dense_rows(grads[1]) : zeros(sum.sizes(), narrow);
    const Tensor grad_stream = empty(sum.sizes(), sum.options());
    const Tensor grad_delta =
        has_delta && type != sum.scalar_type() ? empty(sum.sizes(), narrow) : Tensor();
    normalise_grad(sum, statistics, weights, {with_dense_rows(grads[0]), grad_y}, grad_stream,
                   grad_delta);
    return Tensors{grad_stream, grad_delta.defined() ? grad_delta : grad_stream};
  };
  const Tensors out = record({stream, delta}, {sum, y}, trains(weights), std::move(backward));
  return {out[0], out[1]};
}

Tensor head_norm(const Tensor& qkv, int64_t heads, const NormWeights& query,
                 const NormWeights& key) {
  if (kernels_for(qkv) == nullptr) return head_norm_plain(qkv, heads, query, key);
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
