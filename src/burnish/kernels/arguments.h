#pragma once

#include <cstdint>

/// Kernel arguments: raw pointers and sizes, already validated by the ops layer.
namespace burnish::kernels {

enum class Dtype : uint8_t { kF32, kBf16, kF16 };

/// A row-major matrix whose rows are `stride` elements apart. A null `data` means absent.
struct Matrix {
  void* data = nullptr;
  Dtype dtype = Dtype::kF32;
  int64_t stride = 0;
};

struct QuantizedView;

/// c[m, n] = alpha * a[m, k] b[k, n] + bias[n], plus c itself with `accumulate`. Sums are in fp32.
struct GemmArgs {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  Matrix a;
  Matrix b;                                    // same dtype as a
  const QuantizedView* quantized_b = nullptr;  // replaces b; a must not be transposed
  Matrix c;
  bool a_transposed = false;  // stored as [k, m]
  bool b_transposed = false;  // stored as [n, k]
  const float* bias = nullptr;
  float alpha = 1;
  bool accumulate = false;
};

/// sums[cols] += the sum of x's rows.
struct ColumnSumArgs {
  int64_t rows = 0;
  int64_t cols = 0;
  Matrix x;
  float* sums = nullptr;
};

/// Each row holds `groups` groups of `cols` elements, which are normalized independently.
struct NormShape {
  int64_t rows = 0;
  int64_t groups = 1;
  int64_t cols = 0;
  bool subtract_mean = false;  // LayerNorm if set, else RMSNorm
  float eps = 0;
};

/// Fused residual add and norm: sum = residual + delta (optional), y = norm(sum) * weight + bias.
struct NormArgs {
  NormShape shape;
  Matrix residual;  // fp32, or y's dtype
  Matrix delta;     // y's dtype
  const float* weight = nullptr;
  const float* bias = nullptr;
  Matrix sum;  // residual's dtype
  Matrix y;
  float* statistics = nullptr;  // [rows, groups, 2]: mean and rstd
};

struct NormGradArgs {
  NormShape shape;
  Matrix sum;
  const float* weight = nullptr;
  const float* statistics = nullptr;
  Matrix grad_y;
  Matrix grad_sum;  // optional: the incoming gradient of `sum`
  Matrix grad_residual;
  Matrix grad_delta;             // optional
  float* grad_weight = nullptr;  // optional, accumulated into
  float* grad_bias = nullptr;    // optional, accumulated into
};

/// RoPE on `rotary_dim` elements, from `offset` on, of each of a row's first `rotated_heads`. The
/// rest is copied. Pairs are (i, i + rotary_dim / 2), or (2i, 2i + 1) if `interleaved`.
struct RopeArgs {
  int64_t rows = 0;
  int64_t num_heads = 0;
  int64_t rotated_heads = 0;
  int64_t head_dim = 0;
  int64_t offset = 0;
  int64_t rotary_dim = 0;
  bool interleaved = false;
  Matrix x;
  Matrix y;
  const float* cos_sin = nullptr;  // [rows, rotary_dim]: cosines, then sines
  bool inverse = false;
};

enum class Activation : uint8_t { kSilu, kGeluTanh, kGelu, kRelu, kQuickGelu };
/// QuickGELU is x * sigmoid(alpha * x).
constexpr float kQuickGeluAlpha = 1.702F;

/// out = f(x), times `value` if there is one. Given `grad_y`, `out` is x's gradient instead.
struct ActivationArgs {
  Activation function = Activation::kSilu;
  int64_t rows = 0;
  int64_t cols = 0;
  Matrix x;
  Matrix value;
  Matrix grad_y;
  Matrix out;
  Matrix grad_value;
};

/// Clamped SwiGLU: out = scale * g * sigmoid(alpha * g) * (v + offset), where a row of x is [g, v],
/// g is clamped to at most `limit` and v to [-limit, limit]. Given `grad_y`, `out` is x's gradient
/// instead.
struct GateArgs {
  int64_t rows = 0;
  int64_t cols = 0;
  float alpha = 1;
  float limit = 0;
  float offset = 0;
  Matrix x;
  const float* scales = nullptr;  // one for each row
  Matrix grad_y;
  Matrix out;
  float* grad_scales = nullptr;
};

/// Each row of `out` is the sum of `count` gathered rows of x. An index of -1 is skipped.
struct SumRowsArgs {
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t count = 0;
  const int64_t* sources = nullptr;  // [rows, count]
  Matrix x;
  Matrix out;
};

/// See ops/attention/causal_conv1d.h. Given `grad_y`, `out` is x's gradient instead.
struct CausalConv1dArgs {
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t kernel_size = 0;
  const int64_t* positions = nullptr;
  Matrix x;
  const float* weight = nullptr;  // [kernel_size, cols]
  Matrix grad_y;
  Matrix out;
  float* grad_weight = nullptr;  // accumulated into
};

/// See ops/attention/scan.h. All tensors are fp32 and contiguous as [tokens, heads, ...].
struct ScanArgs {
  int64_t documents = 0;
  int64_t num_heads = 0;
  int64_t num_key_heads = 0;
  int64_t key_dim = 0;
  int64_t value_dim = 0;
  bool delta_rule = false;
  const int64_t* starts = nullptr;  // [documents + 1]
  const float* q = nullptr;
  const float* k = nullptr;
  const float* v = nullptr;
  const float* log_decay = nullptr;
  const float* beta = nullptr;
  Matrix states;  // optional: receives each document's final state
  const int64_t* state_rows = nullptr;
  bool has_initial_state = false;  // that row also holds the initial state
  float* out = nullptr;
  float* errors = nullptr;  // the delta rule's v - S' k, saved for backward
};

/// The gradients must start at zero. grad_q and grad_k hold a partial sum for each of `num_heads`.
struct ScanGradArgs {
  ScanArgs forward;
  const float* grad_out = nullptr;
  float* grad_q = nullptr;
  float* grad_k = nullptr;
  float* grad_v = nullptr;
  float* grad_log_decay = nullptr;
  float* grad_beta = nullptr;
};

/// Counter-based dropout. An element is dropped when the hash of `site`, its token's key and its
/// column is below `threshold`.
struct DropoutSeeds {
  const uint32_t* token_keys = nullptr;  // null: no dropout
  uint32_t site = 0;
  uint32_t threshold = 0;
  float keep_scale = 1;
  /// The index of the first column. In attention, the offset of the queries in `token_keys`, which
  /// starts with the keys' entries.
  uint32_t offset = 0;
};

struct DropoutArgs {
  int64_t rows = 0;
  int64_t cols = 0;
  DropoutSeeds dropout;
  Matrix x;
  Matrix y;
  bool accumulate = false;
};

/// The per-token outputs of cross-entropy. kLogSquares is log(sum(p^2)).
enum TokenScore : uint8_t {
  kLoss,
  kLogProb,
  kEntropy,
  kCorrect,
  kMeanLogit,
  kLogSquares,
  kTokenScores
};

/// A row whose target is `ignore_index` gives zeros. Any other out-of-range target gives NaN.
struct CrossEntropyArgs {
  int64_t rows = 0;
  int64_t vocab_size = 0;
  Matrix logits;
  const int64_t* targets = nullptr;
  const float* weights = nullptr;
  float label_smoothing = 0;
  bool scale_by_probability = false;
  float z_loss = 0;   // the coefficient of logsumexp^2
  float softcap = 0;  // if not 0, logits become softcap * tanh(logit / softcap)
  int64_t ignore_index = -100;
  float* scores = nullptr;  // [rows, kTokenScores]
  Matrix grad;              // optional: of sum(weight * loss). May alias the logits.
};

/// See ops/loss/divergence.h. Both sets of logits are fp32, and may be overwritten.
struct DivergenceArgs {
  int64_t rows = 0;
  int64_t vocab_size = 0;
  Matrix student;
  Matrix teacher;
  float beta = 0;
  float weight = 0;
  float* losses = nullptr;
  Matrix grad;  // optional: of weight * sum(losses). May alias the student's logits.
};

/// Key j is visible to the queries [first[j], end[j]). With fewer KV heads than query heads, this
/// is GQA. The decode kernel supports neither dropout nor `log_sum_exp`.
struct AttentionArgs {
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t num_heads = 0;
  int64_t num_kv_heads = 0;
  int64_t head_dim = 0;
  int64_t value_dim = 0;
  float scale = 1;
  float softcap = 0;             // if not 0, scores become softcap * tanh(score / softcap)
  const float* sinks = nullptr;  // optional: each head's attention sink logit
  Matrix q;
  Matrix k;
  Matrix v;
  const int32_t* first = nullptr;
  const int32_t* end = nullptr;
  DropoutSeeds dropout;
  Matrix out;
  float* log_sum_exp = nullptr;  // [heads, queries]
};

struct AttentionGradArgs {
  AttentionArgs forward;
  Matrix grad_out;
  Matrix grad_q;
  Matrix grad_k;
  Matrix grad_v;
};

/// See ops/attention/sparse_attention.h. Given `grad_out`, `out` and `log_sum_exp` are
/// inputs.
struct SparseAttentionArgs {
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t num_heads = 0;
  int64_t head_dim = 0;
  int64_t value_dim = 0;
  int64_t top_k = 0;
  float scale = 1;
  const float* sinks = nullptr;
  const int32_t* indices = nullptr;  // [queries, top_k]
  Matrix q;
  Matrix kv;
  Matrix out;
  float* log_sum_exp = nullptr;  // [heads, queries]
  Matrix grad_out;
  Matrix grad_q;
  Matrix grad_kv;
};

struct AdamWStep {
  float decay = 1;  // 1 - lr * weight_decay
  float beta1 = 0;
  float beta2 = 0;
  float one_minus_beta1 = 0;  // rounded from double: 1 - 0.999F is off in the fifth digit
  float one_minus_beta2 = 0;
  float step_size = 0;               // lr / (1 - beta1^t)
  float bias_correction2_rsqrt = 1;  // 1 / sqrt(1 - beta2^t)
  float eps = 0;
};

/// One fused AdamW step on flat buffers, which also zeroes the gradient.
struct AdamWArgs {
  int64_t count = 0;
  AdamWStep step;
  const float* grad_scale = nullptr;  // the clipping factor. NaN skips the step.
  void* weight = nullptr;             // bf16 with `low_bits`, else fp32
  int16_t* low_bits = nullptr;
  float* grad = nullptr;
  float* exp_avg = nullptr;
  float* exp_avg_sq = nullptr;
  void* half_copy = nullptr;  // optional: receives the new weight in fp16
};

/// sum += x with stochastic rounding. See ops/optim/stochastic_rounding.h.
struct StochasticAddArgs {
  int64_t count = 0;
  uint32_t seed = 0;
  const float* x = nullptr;
  void* sum = nullptr;  // bf16
};

/// The block size of an 8-bit moment: this many values share a scale.
constexpr int64_t kMomentBlock = 32;

/// Whole blocks, aligned to 16 bytes. See ops/optim/quantized_moment.h.
struct QuantizeMomentArgs {
  int64_t count = 0;
  bool second_moment = false;
  uint32_t seed = 0;
  float* values = nullptr;
  uint8_t* quantized = nullptr;
  float* scales = nullptr;
};

/// An 8-bit floating-point format.
struct Fp8Format {
  float max_value = 0;
  float min_normal = 0;
  float epsilon = 0;  // the gap between 1 and the next value
};

/// y = x rounded to FP8 precision, with a scale for each block. See ops/quant/fp8.h.
struct Fp8RoundArgs {
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t block_rows = 0;
  int64_t block_cols = 0;
  Fp8Format format;
  Matrix x;
  Matrix y;
};

/// *total += the sum of the squares of `count` contiguous values.
struct SumOfSquaresArgs {
  int64_t count = 0;
  Matrix values;
  float* total = nullptr;
};

}  // namespace burnish::kernels
