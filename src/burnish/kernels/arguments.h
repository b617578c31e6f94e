#pragma once

#include <cstdint>

/// What the kernels take: pointers and sizes, already checked by the ops above them.
namespace burnish::kernels {

enum class Dtype : uint8_t { kF32, kBf16, kF16 };

/// Rows of contiguous elements, `stride` elements apart. A null `data` means "not given".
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
  Matrix b;                                    // of a's type
  const QuantizedView* quantized_b = nullptr;  // in place of b, and then a is not transposed
  Matrix c;
  bool a_transposed = false;  // stored as [k, m]
  bool b_transposed = false;  // stored as [n, k]
  const float* bias = nullptr;
  float alpha = 1;
  bool accumulate = false;
};

/// sums[width] += the sum of x's rows.
struct ColumnSumArgs {
  int64_t rows = 0;
  int64_t width = 0;
  Matrix x;
  float* sums = nullptr;
};

/// Each row holds `groups` runs of `width` elements, and each run is normalised alone.
struct NormShape {
  int64_t rows = 0;
  int64_t groups = 1;
  int64_t width = 0;
  bool subtract_mean = false;  // LayerNorm, as against RMSNorm
  float eps = 0;
};

/// sum = stream + delta, if there is a delta; y = norm(sum) * weight + bias.
struct NormArgs {
  NormShape shape;
  Matrix residual;  // fp32, or of y's type
  Matrix delta;     // of y's type
  const float* weight = nullptr;
  const float* bias = nullptr;
  Matrix sum;  // of stream's type
  Matrix y;
  float* statistics = nullptr;  // [rows, groups, 2]: mean, and 1 / deviation
};

struct NormGradArgs {
  NormShape shape;
  Matrix sum;
  const float* weight = nullptr;
  const float* statistics = nullptr;
  Matrix grad_y;
  Matrix grad_sum;  // optional: what later users of the sum send back
  Matrix grad_residual;
  Matrix grad_delta;             // optional
  float* grad_weight = nullptr;  // optional, added to
  float* grad_bias = nullptr;    // optional, added to
};

/// Turns `span` elements, from `offset` on, in each of a row's first `rotated_heads`, and copies
/// the rest. A pair is (i, i + span / 2), or if `interleaved`, two neighbours.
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
  const float* cos_sin = nullptr;  // [rows, span]: cosines, then sines
  bool inverse = false;
};

enum class Activation : uint8_t { kSilu, kGeluTanh, kGelu, kRelu, kQuickGelu };
/// The quick GELU is x * logistic(gain * x).
constexpr float kQuickGeluAlpha = 1.702F;

/// out = f(x), times `value` if there is one. Given `grad_y`, `out` is x's gradient instead.
struct ActivationArgs {
  Activation function = Activation::kSilu;
  int64_t rows = 0;
  int64_t width = 0;
  Matrix x;
  Matrix value;
  Matrix grad_y;
  Matrix out;
  Matrix grad_value;
};

/// out = scale * g * sigmoid(sharpness * g) * (v + offset), where g and v are the halves of x's
/// row, g at most `limit` and v within it. Given `grad_y`, `out` is x's gradient instead.
struct GateArgs {
  int64_t rows = 0;
  int64_t width = 0;
  float alpha = 1;
  float limit = 0;
  float offset = 0;
  Matrix x;
  const float* scales = nullptr;  // one for each row
  Matrix grad_y;
  Matrix out;
  float* grad_scales = nullptr;
};

/// Each row of `out` is the sum of `count` rows of x. A source of -1 is none.
struct SumRowsArgs {
  int64_t rows = 0;
  int64_t width = 0;
  int64_t count = 0;
  const int64_t* sources = nullptr;  // [rows, count]
  Matrix x;
  Matrix out;
};

/// ops/convolution.h has the definition. Given `grad_y`, `out` is x's gradient instead.
struct CausalConv1dArgs {
  int64_t rows = 0;
  int64_t width = 0;
  int64_t kernel_size = 0;
  const int64_t* positions = nullptr;
  Matrix x;
  const float* weight = nullptr;  // [taps, width]
  Matrix grad_y;
  Matrix out;
  float* grad_weight = nullptr;  // added to
};

/// ops/scan.h has the definition. All is fp32, and contiguous as [tokens, heads, ...].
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
  Matrix states;  // optional: a document's last state goes to its row of these
  const int64_t* state_rows = nullptr;
  bool has_initial_state = false;  // and it starts from that row
  float* out = nullptr;
  float* errors = nullptr;  // each value, less what the state held for its key
};

/// The gradients start at zero. Those of q and k have a part for each of `heads`.
struct ScanGradArgs {
  ScanArgs forward;
  const float* grad_out = nullptr;
  float* grad_q = nullptr;
  float* grad_k = nullptr;
  float* grad_v = nullptr;
  float* grad_log_decay = nullptr;
  float* grad_rate = nullptr;
};

/// An element is dropped when a hash of `site`, its token's key and its column is below
/// `threshold`.
struct DropoutSeeds {
  const uint32_t* token_keys = nullptr;  // null: no dropout
  uint32_t site = 0;
  uint32_t threshold = 0;
  float keep_scale = 1;
  /// The number of the first column. In attention, where the queries' keys start in `token_keys`,
  /// which begins with the keys' own.
  uint32_t offset = 0;
};

struct DropoutArgs {
  int64_t rows = 0;
  int64_t width = 0;
  DropoutSeeds dropout;
  Matrix x;
  Matrix y;
  bool accumulate = false;
};

/// The columns of a cross-entropy's result. kLogSquares is the log of the summed squared
/// probabilities.
enum TokenScore : uint8_t {
  kLoss,
  kLogProb,
  kEntropy,
  kCorrect,
  kMeanLogit,
  kLogSquares,
  kTokenScores
};

/// A row whose target is `ignore_index` gives zeros, and one with any other stray target gives NaN.
struct CrossEntropyArgs {
  int64_t rows = 0;
  int64_t vocab_size = 0;
  Matrix logits;
  const int64_t* targets = nullptr;
  const float* weights = nullptr;
  float label_smoothing = 0;
  bool scale_by_probability = false;
  float z_loss = 0;   // the factor of the squared log-sum-exp
  float softcap = 0;  // if not 0, each logit is first taken to softcap * tanh(logit / softcap)
  int64_t ignore_index = -100;
  float* scores = nullptr;  // [rows, kTokenScores]
  Matrix grad;              // optional: of sum(weight * loss). Its rows may lie over the logits'.
};

/// ops/divergence.h has the definition. Both sets of logits are fp32, and may be overwritten.
struct DivergenceArgs {
  int64_t rows = 0;
  int64_t vocab_size = 0;
  Matrix student;
  Matrix teacher;
  float beta = 0;
  float weight = 0;
  float* losses = nullptr;
  Matrix grad;  // optional: of weight * sum(losses). Its rows may lie over the student's.
};

/// Key j is seen by the query rows [first[j], end[j]), and hidden from those on either side.
struct AttentionArgs {
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t num_heads = 0;
  int64_t num_kv_heads = 0;
  int64_t head_dim = 0;
  int64_t value_dim = 0;
  float scale = 1;
  float softcap = 0;             // if not 0, a score is taken to softcap * tanh(score / softcap)
  const float* sinks = nullptr;  // optional: each head's score for a key that has no value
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

/// ops/sparse_attention.h has the definition. Given `grad_out`, `out` and `log_sum_exp` are inputs.
struct SparseAttentionArgs {
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t num_heads = 0;
  int64_t head_dim = 0;
  int64_t value_dim = 0;
  int64_t top_k = 0;
  float scale = 1;
  const float* sinks = nullptr;
  const int32_t* indices = nullptr;  // [queries, choices]
  Matrix q;
  Matrix kv;
  Matrix out;
  float* log_sum_exp = nullptr;  // [heads, queries]
  Matrix grad_out;
  Matrix grad_q;
  Matrix grad_kv;
};

struct AdamWStep {
  float decay = 1;  // 1 - rate * weight_decay
  float beta1 = 0;
  float beta2 = 0;
  float one_minus_beta1 = 0;  // rounded from double: 1 - 0.999F is off in the fifth digit
  float one_minus_beta2 = 0;
  float step_size = 0;               // rate / (1 - beta1^t)
  float bias_correction2_rsqrt = 1;  // 1 / sqrt(1 - beta2^t)
  float eps = 0;
};

/// One update of flat buffers, which also zeroes the gradient.
struct AdamWArgs {
  int64_t count = 0;
  AdamWStep step;
  const float* grad_scale = nullptr;  // one value, for clipping. If it is NaN, nothing is changed.
  void* weight = nullptr;             // bf16 if there are low bits, else fp32
  int16_t* low_bits = nullptr;
  float* grad = nullptr;
  float* exp_avg = nullptr;
  float* exp_avg_sq = nullptr;
  void* half_copy = nullptr;  // optional: gets the new weight in fp16
};

/// sum += x, rounded at random. ops/rounding.h has the definition.
struct StochasticAddArgs {
  int64_t count = 0;
  uint32_t seed = 0;
  const float* x = nullptr;
  void* sum = nullptr;  // bf16
};

/// The values that share a scale in an 8-bit moment.
constexpr int64_t kMomentBlock = 32;

/// Values and their codes, in whole blocks that start on 16 bytes. ops/moment_codes.h has the
/// definition.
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
  float epsilon = 0;  // of the values from 1 to 2
};

/// y = x with the precision of FP8, under a scale for each block. ops/fp8.h has the definition.
struct Fp8RoundArgs {
  int64_t rows = 0;
  int64_t width = 0;
  int64_t block_rows = 0;
  int64_t block_width = 0;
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
