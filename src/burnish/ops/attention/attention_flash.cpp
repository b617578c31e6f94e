// When a query takes part in several flash calls, their outputs are merged by log-sum-exp. Each
// call's backward pass then gets the merged output and log-sum-exp, which makes it return exactly
// its part of the gradient. Sinks are merged in the same way.

#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>

#include <algorithm>

#include "burnish/core/error.h"
#include "burnish/ops/attention/attention.h"
#include "burnish/ops/runtime/operands.h"

namespace burnish::ops {
namespace {

/// The log-sum-exp of no keys. It is finite, so that a difference of two is not NaN.
constexpr double kNoScore = -1e30;

Tensor gathered(const Tensor& all, const Tensor& rows, int64_t dim = 0) {
  return rows.defined() ? all.index_select(dim, rows) : all;
}

/// [tokens, heads, head_dim], as the kernels take it.
Tensor by_head(const Tensor& all, const Tensor& rows, const AttentionOptions& options) {
  return gathered(all, rows).unflatten(1, {-1, options.head_dim});
}

Qkv by_head(const Qkv& x, const FlashCall& call, const AttentionOptions& options) {
  return {by_head(x.q, call.query_rows, options), by_head(x.k, call.key_rows, options),
          by_head(x.v, call.key_rows, options)};
}

/// The sliding window: how many keys are visible on each side of a query.
struct Window {
  std::optional<int64_t> left;
  std::optional<int64_t> right;
};

Window window_of(const FlashCall& call) {
  return call.window > 0 ? Window{call.window - 1, 0} : Window{};
}

/// A max_seqlen_q of 1 selects a decode kernel, which has no matching backward pass.
int64_t query_bound(const FlashCall& call) {
  return std::max<int64_t>(call.max_seqlen_q, call.seqused_k.defined() ? 1 : 2);
}

/// The output is [queries, heads, head_dim].
AttentionOutput run_flash(const Qkv& x, const FlashCall& call, const AttentionOptions& options) {
  const Qkv part = by_head(x, call, options);
  const Window window = window_of(call);
  const auto results = at::_flash_attention_forward(
      part.q, part.k, part.v, call.cu_seqlens_q, call.cu_seqlens_k, query_bound(call),
      call.max_seqlen_k,
      /*dropout_p=*/0, call.causal, /*return_debug_mask=*/false, std::optional(options.scale),
      window.left, window.right,
      call.seqused_k.defined() ? std::optional(call.seqused_k) : std::nullopt);
  expect_shape("flash attention's log-sum-exp", std::get<1>(results),
               {options.num_heads, part.q.size(0)});
  return {std::get<0>(results), std::get<1>(results)};
}

bool one_call_covers_queries(const std::vector<FlashCall>& calls) {
  return calls.size() == 1 && !calls[0].query_rows.defined();
}

AttentionOutput flash_forward(const Qkv& x, const AttentionOptions& options) {
  const std::vector<FlashCall>& calls = *options.mask.flash_calls;
  const Tensor& sinks = options.sinks.value;
  if (one_call_covers_queries(calls) && !sinks.defined()) {
    const AttentionOutput only = run_flash(x, calls[0], options);
    return {only.out.flatten(1), only.log_sum_exp};
  }
  const auto fp32 = x.q.options().dtype(at::kFloat);
  Tensor out = zeros({x.q.size(0), options.num_heads, options.head_dim}, fp32);
  Tensor running_lse = empty({options.num_heads, x.q.size(0)}, fp32).fill_(kNoScore);
  if (sinks.defined()) running_lse.copy_(sinks.unsqueeze(1));
  for (const FlashCall& call : calls) {
    const Tensor& rows = call.query_rows;
    const AttentionOutput part = run_flash(x, call, options);
    const Tensor merged_lse = gathered(running_lse, rows, 1).logaddexp(part.log_sum_exp);
    const Tensor fraction = (part.log_sum_exp - merged_lse).exp_().t().unsqueeze(2);
    const Tensor merged = gathered(out, rows).lerp_(part.out.to(at::kFloat), fraction);
    running_lse =
        rows.defined() ? running_lse.index_copy_(1, rows, merged_lse) : merged_lse.contiguous();
    if (rows.defined()) out.index_copy_(0, rows, merged);
  }
  return {out.flatten(1).to(x.q.dtype()), running_lse};
}

void flash_backward(const Qkv& x, const AttentionOptions& options, const AttentionOutput& output,
                    const Tensor& grad_out, const Qkv& grads) {
  const std::vector<FlashCall>& calls = *options.mask.flash_calls;
  const bool one_call_covers_all = one_call_covers_queries(calls) && !calls[0].key_rows.defined();
  if (!one_call_covers_all) {
    for (const Tensor& grad : {grads.q, grads.k, grads.v}) grad.zero_();
  }
  const auto accumulate_grad = [one_call_covers_all](const Tensor& sum, const Tensor& rows,
                                                     const Tensor& part) {
    if (one_call_covers_all) {
      sum.copy_(part.flatten(1));
    } else if (rows.defined()) {
      sum.index_copy_(0, rows, sum.index_select(0, rows).add_(part.flatten(1)));
    } else {
      sum.add_(part.flatten(1));
    }
  };
  // Read only under dropout.
  const Tensor generator_state = empty({2}, x.q.options().dtype(at::kUInt64));
  for (const FlashCall& call : calls) {
    expect(!call.seqused_k.defined(),
           "attention: a KV cache mask does not support the backward pass");
    const Qkv part = by_head(x, call, options);
    const Window window = window_of(call);
    const auto [grad_q, grad_k, grad_v] = at::_flash_attention_backward(
        by_head(grad_out, call.query_rows, options), part.q, part.k, part.v,
        by_head(output.out, call.query_rows, options),
        gathered(output.log_sum_exp, call.query_rows, 1), call.cu_seqlens_q, call.cu_seqlens_k,
        query_bound(call), call.max_seqlen_k, /*dropout_p=*/0, call.causal, generator_state,
        generator_state, options.scale, window.left, window.right);
    accumulate_grad(grads.q, call.query_rows, grad_q);
    accumulate_grad(grads.k, call.key_rows, grad_k);
    accumulate_grad(grads.v, call.key_rows, grad_v);
  }
}

}  // namespace

const AttentionBackend kFlashAttention{flash_forward, flash_backward};

}  // namespace burnish::ops
