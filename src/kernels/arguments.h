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

/// c[m, n] = alpha * a[m, k] b[k, n] + bias[n], plus c itself with `accumulate`. Sums are in fp32.
struct GemmArgs {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  Matrix a;
  Matrix b;  // of a's type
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
  bool centred = false;  // LayerNorm, as against RMSNorm
  float eps = 0;
};

/// sum = stream + delta, if there is a delta; y = norm(sum) * weight + bias.
struct NormArgs {
  NormShape shape;
  Matrix stream;  // fp32, or of y's type
  Matrix delta;   // of y's type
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
  Matrix grad_stream;
  Matrix grad_delta;             // optional
  float* grad_weight = nullptr;  // optional, added to
  float* grad_bias = nullptr;    // optional, added to
};

/// Turns the pairs (i, i + head_dim / 2) of each row's first `rotated_heads`, and copies the rest.
struct RopeArgs {
  int64_t rows = 0;
  int64_t heads = 0;
  int64_t rotated_heads = 0;
  int64_t head_dim = 0;
  Matrix x;
  Matrix y;
  const float* angles = nullptr;  // [rows, head_dim]: cosines, then sines
  bool inverse = false;
};

enum class Activation : uint8_t { kSilu, kGeluTanh, kGelu, kRelu };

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

/// An element is dropped when a hash of `site`, its token's key and its column is below
/// `threshold`.
struct DropoutNoise {
  const uint32_t* token_keys = nullptr;  // null: no dropout
  uint32_t site = 0;
  uint32_t threshold = 0;
  float keep_scale = 1;
  /// The number of the first column. In attention, where the queries' keys start in `token_keys`,
  /// which begins with the keys' own.
  uint32_t first = 0;
};

struct DropoutArgs {
  int64_t rows = 0;
  int64_t width = 0;
  DropoutNoise noise;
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
  int64_t classes = 0;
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
  int64_t classes = 0;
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
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  float scale = 1;
  Matrix q;
  Matrix k;
  Matrix v;
  const int32_t* first = nullptr;
  const int32_t* end = nullptr;
  DropoutNoise noise;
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

struct AdamWStep {
  float decay = 1;  // 1 - rate * weight_decay
  float beta1 = 0;
  float beta2 = 0;
  float one_minus_beta1 = 0;  // rounded from double: 1 - 0.999F is off in the fifth digit
  float one_minus_beta2 = 0;
  float step_size = 0;        // rate / (1 - beta1^t)
  float root_correction = 1;  // 1 / sqrt(1 - beta2^t)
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
  float* mean = nullptr;
  float* variance = nullptr;
  void* half_copy = nullptr;  // optional: gets the new weight in fp16
};

/// sum += x, rounded at random. ops/rounding.h has the definition.
struct AddRoundedArgs {
  int64_t count = 0;
  uint32_t seed = 0;
  const float* x = nullptr;
  void* sum = nullptr;  // bf16
};

/// The values that share a scale in an 8-bit moment.
constexpr int64_t kMomentBlock = 32;

/// Values and their codes, in whole blocks that start on 16 bytes. ops/moment_codes.h has the
/// definition.
struct MomentCodeArgs {
  int64_t count = 0;
  bool squares = false;
  uint32_t seed = 0;
  float* values = nullptr;
  uint8_t* codes = nullptr;
  float* scales = nullptr;
};

/// An 8-bit floating-point format.
struct Fp8Format {
  float largest = 0;
  float least_normal = 0;
  float spacing = 0;  // of the values from 1 to 2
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
