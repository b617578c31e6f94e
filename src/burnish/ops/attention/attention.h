#pragma once

#include <functional>

#include "burnish/ops/attention/mask.h"
#include "burnish/ops/pointwise/dropout.h"

namespace burnish::ops {

struct AttentionOptions {
  int64_t num_heads = 0;
  int64_t num_kv_heads = 0;
  int64_t head_dim = 0;
  double scale = 1;
  ColumnMask mask;
  Dropout dropout;
  int64_t v_head_dim = 0;  // a value's size, if it is not head_dim
  double softcap = 0;      // if not 0, a score is taken to softcap * tanh(score / softcap)
  Weight sinks;            // optional, fp32 [heads]: the score of a key that has no value

  [[nodiscard]] int64_t value_dim() const { return v_head_dim > 0 ? v_head_dim : head_dim; }
};

/// Whether flash attention takes such heads. Its dropout draws from a generator, so that its noise
/// would depend on the layout.
inline bool flash_supports(int64_t head_dim, double softcap, bool drops) {
  return head_dim % 8 == 0 && head_dim <= 256 && softcap == 0 && !drops;
}

/// Attention's inputs, or their gradients.
struct Qkv {
  Tensor q;  // [queries, heads * head_dim]
  Tensor k;  // [keys, kv_heads * head_dim]
  Tensor v;  // [keys, kv_heads * value_dim]

  /// Views of the columns of a tensor that holds the three side by side.
  static Qkv split(const Tensor& qkv, const AttentionOptions& options);
};

/// softmax(scale * q k') v over the visible keys; a query that sees none gives zeros. It builds
/// the whole score matrix.
Tensor attention_reference(const Qkv& x, const AttentionOptions& options);

/// Self-attention on the columns of q, k and v side by side.
Tensor attention(const Tensor& qkv, const AttentionOptions& options);

/// For a caller that has only some of the tokens. Both take keys and values side by side.
struct KvAllGather {
  std::function<Tensor(const Tensor& own)> all_gather;
  std::function<Tensor(const Tensor& all)> reduce_scatter;
  bool has_trainable_weights = false;  // that adds to a weight's gradient
};
/// Own queries attend to all keys. These are not saved, but gathered again for the gradient.
Tensor attention(const Tensor& qkv, const AttentionOptions& options, const KvAllGather& exchange);

/// Attention to stored rows that begin with the keys and end with the values, which may overlap.
/// Records no gradient.
Tensor cached_attention(const Tensor& q, const Tensor& kv, const AttentionOptions& options);

struct AttentionOutput {
  Tensor out;
  Tensor log_sum_exp;  // fp32 [heads, queries], if the backward pass needs it
};

/// A sink is a key whose value is zero, and so has that key's slope.
void add_sink_gradient(const Weight& sinks, const AttentionOutput& attended,
                       const Tensor& grad_out);

/// One way to compute attention, with no graph. Rows must be contiguous.
struct AttentionBackend {
  AttentionOutput (*forward)(const Qkv& x, const AttentionOptions& options);
  void (*backward)(const Qkv& x, const AttentionOptions& options, const AttentionOutput& attended,
                   const Tensor& grad_out, const Qkv& grads);
};

/// Burnish's own kernel.
extern const AttentionBackend kCpuAttention;
/// ATen's variable-length flash kernels, one call for each of the mask's `calls`.
extern const AttentionBackend kFlashAttention;
/// The plain twin a tile of queries at a time, so that memory is linear in tokens.
extern const AttentionBackend kTiledAttention;
constexpr int32_t kTileQueries = 256;  // at most

}  // namespace burnish::ops
