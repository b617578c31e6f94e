#pragma once

#include "burnish/ops/runtime/tensor.h"

namespace burnish::ops {

struct NormWeights {
  Weight weight;               // fp32 [width]
  Weight bias;                 // fp32 [width], optional
  bool subtract_mean = false;  // LayerNorm, as against RMSNorm
  double eps = 0;
};

struct NormOutput {
  Tensor sum;
  Tensor y;
};

/// sum = stream + delta, and y = norm(sum) * weight + bias, in `type`. The stream is
/// [tokens, width], in fp32 or `type`; `delta` is in `type`, and may be undefined.
NormOutput add_norm(const Tensor& stream, const Tensor& delta, const NormWeights& weights,
                    at::ScalarType type);
NormOutput add_norm_reference(const Tensor& stream, const Tensor& delta, const NormWeights& weights,
                              at::ScalarType type);

struct NormForward {
  NormOutput out;
  Tensor statistics;  // fp32 [tokens, 1, 2]
};

/// The kernel alone, with no graph.
NormForward add_norm_forward(const Tensor& stream, const Tensor& delta, const NormWeights& weights,
                             at::ScalarType type);
/// Returns the stream's gradient, and with `for_delta` the same in y's type. `grads.sum` may be
/// undefined.
Tensors add_norm_backward(const Tensor& sum, const Tensor& statistics, const NormWeights& weights,
                          const NormOutput& grads, bool for_delta);

/// Normalises each query head and each key head of qkv[tokens, (heads + 2 kv_heads) * head_dim].
Tensor qk_norm(const Tensor& qkv, int64_t heads, const NormWeights& query, const NormWeights& key);
Tensor qk_norm_reference(const Tensor& qkv, int64_t heads, const NormWeights& query,
                         const NormWeights& key);

}  // namespace burnish::ops
