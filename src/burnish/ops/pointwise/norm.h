#pragma once

#include "burnish/ops/runtime/tensor.h"

namespace burnish::ops {

struct NormWeights {
  Weight weight;               // fp32 [hidden_size]
  Weight bias;                 // fp32 [hidden_size], optional
  bool subtract_mean = false;  // LayerNorm if set, else RMSNorm
  double eps = 0;
};

struct NormOutput {
  Tensor sum;
  Tensor y;
};

/// Fused residual add and norm: sum = residual + delta, and y = norm(sum) * weight + bias, in
/// `dtype`. `residual` is [tokens, hidden_size], in fp32 or `dtype`. `delta` is in `dtype`, and may
/// be undefined.
NormOutput add_norm(const Tensor& residual, const Tensor& delta, const NormWeights& weights,
                    at::ScalarType dtype);
NormOutput add_norm_reference(const Tensor& residual, const Tensor& delta,
                              const NormWeights& weights, at::ScalarType dtype);

struct NormForward {
  NormOutput out;
  Tensor statistics;  // fp32 [tokens, 1, 2]: mean and rstd
};

/// The raw kernel, without autograd.
NormForward add_norm_forward(const Tensor& residual, const Tensor& delta,
                             const NormWeights& weights, at::ScalarType dtype);
/// Returns the residual's gradient, and with `for_delta` a copy in y's dtype. `grads.sum` may be
/// undefined.
Tensors add_norm_backward(const Tensor& sum, const Tensor& statistics, const NormWeights& weights,
                          const NormOutput& grads, bool for_delta);

/// QK-norm: normalizes each query and key head of qkv[tokens, (num_heads + 2 num_kv_heads) *
/// head_dim].
Tensor qk_norm(const Tensor& qkv, int64_t num_heads, const NormWeights& query,
               const NormWeights& key);
Tensor qk_norm_reference(const Tensor& qkv, int64_t num_heads, const NormWeights& query,
                         const NormWeights& key);

}  // namespace burnish::ops
