#include "burnish/ops/attention.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>

#include <limits>

#include "burnish/core/error.h"
#include "burnish/ops/autograd.h"
#include "burnish/ops/backend.h"

namespace burnish::ops {

Tensor attention_plain(const Tensor& q, const Tensor& kv, const AttentionOptions& options) {
  const auto by_head = [&](const Tensor& x) {  // [heads, tokens, head_dim]
    const Tensor heads = x.to(at::kFloat).unflatten(1, {-1, options.head_dim}).transpose(0, 1);
    return heads.repeat_interleave(options.heads / heads.size(0), 0);
  };
  const Tensors halves = kv.chunk(2, 1);
  const Tensor rows = at::arange(q.size(0), options.mask.first.options()).unsqueeze(1);
  const Tensor hidden = rows.lt(options.mask.first).logical_or(rows.ge(options.mask.end));
  const Tensor scores = by_head(q).matmul(by_head(halves[0]).mT()) * options.scale;
  Tensor weights = scores.masked_fill(hidden, std::numeric_limits<float>::lowest())
                       .softmax(-1)
                       .masked_fill(hidden, 0);
  if (options.dropout.active()) {
    Tensors factors;
    for (uint32_t head = 0; head < options.heads; ++head) {
      factors.push_back(options.dropout.factors(options.dropout.token_keys, head));
    }
    weights = weights * at::stack(factors);
  }
  return weights.matmul(by_head(halves[1])).transpose(0, 1).flatten(1).to(q.dtype());
}

namespace {

void check(const Tensor& q, const Tensor& kv, const AttentionOptions& options) {
  expect(options.kv_heads > 0 && options.heads % options.kv_heads == 0,
         "attention: {} query heads do not divide over {} key heads", options.heads,
         options.kv_heads);
  expect_shape("attention: q", q, {-1, options.heads * options.head_dim});
  expect_shape("attention: kv", kv, {-1, 2 * options.kv_heads * options.head_dim});
  expect_like("attention: kv", kv, q);
  expect_shape("attention: mask.first", options.mask.first, {kv.size(0)});
  expect_shape("attention: mask.end", options.mask.end, {kv.size(0)});
  if (!options.dropout.active()) return;
  expect_shape("attention: dropout's keys", options.dropout.token_keys, {q.size(0)});
  expect_shape("attention: dropout's keys", options.dropout.token_keys, {kv.size(0)});
}

kernels::AttentionArgs arguments(const Tensor& q, const Tensor& kv, const AttentionOptions& options,
                                 const Tensor& out, const Tensor& log_sum_exp) {
  return {.queries = q.size(0),
          .keys = kv.size(0),
          .heads = options.heads,
          .kv_heads = options.kv_heads,
          .head_dim = options.head_dim,
          .scale = static_cast<float>(options.scale),
          .q = matrix(q),
          .k = matrix(kv),
          .v = matrix(kv.slice(1, kv.size(1) / 2)),
          .first = data<int32_t>(options.mask.first),
          .end = data<int32_t>(options.mask.end),
          .noise = options.dropout.noise(),
          .out = matrix(out),
          .log_sum_exp = data<float>(log_sum_exp)};
}

}  // namespace

Tensor attention(const Tensor& qkv, const AttentionOptions& options) {
  const int64_t width = options.heads * options.head_dim;
  const auto* kernels = kernels_for(qkv);
  const Tensor input = kernels != nullptr ? with_dense_rows(qkv.tensor_data()) : qkv;
  const Tensor q = input.slice(1, 0, width);
  const Tensor kv = input.slice(1, width);
  check(q, kv, options);
  if (kernels == nullptr) return attention_plain(q, kv, options);

  const Tensor out = empty(q.sizes(), q.options());
  const Tensor log_sum_exp = empty({options.heads, q.size(0)}, q.options().dtype(at::kFloat));
  kernels->attention(arguments(q, kv, options, out, log_sum_exp));
  return record({qkv}, {out}, false, [=](const Tensors& grads) {
    const Tensor grad_out = with_dense_rows(grads[0]);
    const Tensor grad = empty(input.sizes(), input.options());
    kernels->attention_grad({.forward = arguments(q, kv, options, out, log_sum_exp),
                             .grad_out = matrix(grad_out),
                             .grad_q = matrix(grad),
                             .grad_k = matrix(grad.slice(1, width)),
                             .grad_v = matrix(grad.slice(1, width + kv.size(1) / 2))});
    return Tensors{grad};
  })[0];
}

Tensor cached_attention(const Tensor& q, const Tensor& kv, const AttentionOptions& options) {
  check(q, kv, options);
  const NoGrad no_grad;
  const auto* kernels = kernels_for(q);
  if (kernels == nullptr) return attention_plain(q, kv, options);
  Tensor out = empty(q.sizes(), q.options());
  kernels->attention(arguments(q, kv, options, out, {}));
  return out;
}

}  // namespace burnish::ops
