#pragma once

#include "burnish/ops/dropout.h"
#include "burnish/ops/tensor.h"

namespace burnish::ops {

/// FlashMask's column intervals: key j is hidden from the query rows before first[j] and from
/// end[j] on. Causal order, packed documents, windows and shared prompts are all of this form.
struct ColumnMask {
  Tensor first;  // int32 [keys]
  Tensor end;    // int32 [keys]
};

struct AttentionOptions {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  double scale = 1;
  ColumnMask mask;
  Dropout dropout;
};

/// softmax(scale * q k') v over the visible keys; a query that sees none gives zeros. q is
/// [queries, heads * head_dim], and kv is [keys, 2 * kv_heads * head_dim], keys before values.
Tensor attention_plain(const Tensor& q, const Tensor& kv, const AttentionOptions& options);

/// Self-attention on the columns of q and kv side by side.
Tensor attention(const Tensor& qkv, const AttentionOptions& options);

/// Attention to stored keys and values. Records no gradient.
Tensor cached_attention(const Tensor& q, const Tensor& kv, const AttentionOptions& options);

}  // namespace burnish::ops
