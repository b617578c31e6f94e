#pragma once

#include "burnish/ops/runtime/tensor.h"

namespace burnish::ops {

struct SparseAttentionOptions {
  int64_t value_dim = 0;
  double scale = 1;
  Weight sinks;  // as in AttentionOptions
};

/// Each query attends to the `rows` that its row of `chosen` names, in int32, where -1 names none.
/// A row is the key for all of q[queries, heads * dim]'s heads, and its start is the value. Time
/// and memory follow the number of choices, and not that of rows.
Tensor sparse_attention(const Tensor& q, const Tensor& rows, const Tensor& chosen,
                        const SparseAttentionOptions& options);

/// fp32 [queries, keys]: the sum over q's heads of weight * relu(q . key). Records no gradient.
Tensor index_scores(const Tensor& q, const Tensor& weights, const Tensor& keys);

}  // namespace burnish::ops
