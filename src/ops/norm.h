#pragma once

#include "burnish/ops/tensor.h"

namespace burnish::ops {

struct NormWeights {
  Weight weight;         // fp32 [width]
  Weight bias;           // fp32 [width], optional
  bool centred = false;  // LayerNorm, as against RMSNorm
  double eps = 0;
};

struct Normed {
  Tensor sum;
  Tensor y;
};

/// sum = stream + delta, and y = norm(sum) * weight + bias, in `type`. The stream is
/// [tokens, width], in fp32 or `type`; `delta` is in `type`, and may be undefined.
Normed add_norm(const Tensor& stream, const Tensor& delta, const NormWeights& weights,
                at::ScalarType type);
Normed add_norm_plain(const Tensor& stream, const Tensor& delta, const NormWeights& weights,
                      at::ScalarType type);

/// Normalises each query head and each key head of qkv[tokens, (heads + 2 kv_heads) * head_dim].
Tensor head_norm(const Tensor& qkv, int64_t heads, const NormWeights& query,
                 const NormWeights& key);
Tensor head_norm_plain(const Tensor& qkv, int64_t heads, const NormWeights& query,
                       const NormWeights& key);

}  // namespace burnish::ops
