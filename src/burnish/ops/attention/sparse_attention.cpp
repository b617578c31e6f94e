#include "burnish/ops/attention/sparse_attention.h"

#include <ATen/ops/cat.h>

#include <limits>

#include "burnish/core/error.h"
#include "burnish/ops/attention/attention.h"
#include "burnish/ops/linear/gemm.h"
#include "burnish/ops/runtime/autograd.h"
#include "burnish/ops/runtime/dispatch.h"

namespace burnish::ops {
namespace {

Tensor sparse_plain(const Tensor& q, const Tensor& rows, const Tensor& chosen,
                    const SparseAttentionOptions& options) {
  const Tensor keys = rows.index_select(0, chosen.clamp_min(0).flatten())
                          .to(at::kFloat)
                          .unflatten(0, chosen.sizes());
  const Tensor hidden = chosen.lt(0).unsqueeze(1);
  // [queries, heads, choices]
  Tensor scores = (q.to(at::kFloat).unflatten(1, {-1, rows.size(1)}).bmm(keys.mT()) * options.scale)
                      .masked_fill(hidden, std::numeric_limits<float>::lowest());
  if (options.sinks.value.defined())
    scores = at::cat({scores, leaf(options.sinks).unsqueeze(1).expand({q.size(0), -1, 1})}, 2);
  const Tensor weights = scores.softmax(2).narrow(2, 0, chosen.size(1)).masked_fill(hidden, 0);
  return weights.bmm(keys.narrow(2, 0, options.value_dim)).flatten(1).to(q.dtype());
}

Tensor sparse_in_tiles(const Tensor& q, const Tensor& rows, const Tensor& chosen,
                       const SparseAttentionOptions& options) {
  constexpr int64_t kMostGathered = int64_t{1} << 25;
  const int64_t tile = 1 + kMostGathered / (chosen.size(1) * rows.size(1));
  // A row's gradient is a long sum.
  const Tensor wide = rows.requires_grad() ? rows.to(at::kFloat) : rows;
  const Tensors queries = q.split(tile);
  const Tensors choices = chosen.split(tile);
  Tensors tiles;
  for (size_t i = 0; i < queries.size(); ++i) {
    tiles.push_back(recompute({queries[i], wide}, [own = choices[i], options](const Tensors& in) {
      return Tensors{sparse_plain(in[0], in[1], own, options)};
    })[0]);
  }
  return at::cat(tiles);
}

}  // namespace

Tensor sparse_attention(const Tensor& q, const Tensor& rows, const Tensor& chosen,
                        const SparseAttentionOptions& options) {
  const int64_t dim = rows.size(1);
  const int64_t heads = q.size(1) / dim;
  expect_shape("sparse_attention: q", q, {chosen.size(0), heads * dim});
  expect_shape("sparse_attention: sinks", options.sinks.value, {heads});
  expect_like("sparse_attention: rows", rows, q);
  expect(options.value_dim > 0 && options.value_dim <= dim && chosen.size(1) > 0,
         "sparse_attention: values of {} in rows of {}, with {} choices", options.value_dim, dim,
         chosen.size(1));
  if (!has_fused_kernel(Op::kSparseAttention, q)) return sparse_in_tiles(q, rows, chosen, options);
  expect(chosen.numel() == 0 || chosen.max().item<int64_t>() < rows.size(0),
         "sparse_attention: a choice is past the {} rows", rows.size(0));
  const AttentionOutput attended{empty({q.size(0), heads * options.value_dim}, q.options()),
                                 empty({heads, q.size(0)}, at::kFloat)};
  const auto run = [=, queries = with_dense_rows(q.tensor_data()),
                    keys = with_dense_rows(rows.tensor_data()),
                    choices = chosen.contiguous()](const Tensor& grad_out) {
    const auto room = [&](const Tensor& like) {
      return grad_out.defined() ? empty(like.sizes(), like.options()) : Tensor();
    };
    Tensors grads{room(queries), room(keys)};
    KernelGuard(queries)->sparse_attention(
        {queries.size(0), keys.size(0), heads, dim, options.value_dim, choices.size(1),
         static_cast<float>(options.scale), data<float>(options.sinks.value),
         data<int32_t>(choices), matrix(queries), matrix(keys), matrix(attended.out),
         data<float>(attended.log_sum_exp), matrix(grad_out), matrix(grads[0]), matrix(grads[1])});
    return grads;
  };
  run({});
  return record({q, rows}, {attended.out}, options.sinks.requires_grad(),
                [=](const Tensors& grads) {
                  add_sink_gradient(options.sinks, attended, grads[0]);
                  return run(with_dense_rows(grads[0]));
                })[0];
}

Tensor index_scores(const Tensor& q, const Tensor& weights, const Tensor& keys) {
  const NoGrad no_grad;
  const Tensor each = empty({weights.numel(), keys.size(0)}, q.options().dtype(at::kFloat));
  gemm_into(each, q.reshape({-1, keys.size(1)}), keys.t());
  return weights.to(at::kFloat)
      .unsqueeze(1)
      .bmm(each.relu_().unflatten(0, weights.sizes()))
      .squeeze(1);
}

}  // namespace burnish::ops
