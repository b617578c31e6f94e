// Each fused op's self-check, and then the table of descriptors.

#include "burnish/ops/runtime/registry.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "burnish/ops/attention/attention.h"
#include "burnish/ops/attention/causal_conv1d.h"
#include "burnish/ops/attention/scan.h"
#include "burnish/ops/attention/sparse_attention.h"
#include "burnish/ops/linear/gemm.h"
#include "burnish/ops/linear/linear.h"
#include "burnish/ops/loss/cross_entropy.h"
#include "burnish/ops/loss/divergence.h"
#include "burnish/ops/moe/expert_rows.h"
#include "burnish/ops/optim/adamw.h"
#include "burnish/ops/optim/quantized_moment.h"
#include "burnish/ops/optim/stochastic_rounding.h"
#include "burnish/ops/pointwise/activation.h"
#include "burnish/ops/pointwise/norm.h"
#include "burnish/ops/pointwise/rope.h"
#include "burnish/ops/quant/fake_quant.h"
#include "burnish/ops/quant/quantized.h"
#include "burnish/ops/runtime/op_test_case.h"

namespace burnish::ops {
namespace {

constexpr int64_t kRows = 19;

Tensors exercise_gemm(RandomInputs& inputs, CheckSizes sizes) {
  const int64_t cols = sizes.cols;
  const Tensor x = inputs.normal({kRows, cols});
  const Tensor weight = inputs.normal({40, cols});
  const Tensor y = gemm(x, weight.t(), {.bias = inputs.normal_fp32({40}), .alpha = 0.5});
  const Tensor grad_y = inputs.normal({kRows, 40});
  const Tensor sum = inputs.normal_fp32({40, cols}, 5);
  gemm_into(sum, grad_y.t(), x, {.accumulate = true});
  const Tensor logits = inputs.normal_fp32({kRows, 48});
  gemm_into(logits.narrow(1, 0, 40), x, weight.t());
  return {y, sum, logits, gemm(grad_y, weight), gemm(x.narrow(0, 0, 1), weight.t())};
}

Tensors exercise_norm(RandomInputs& inputs, CheckSizes sizes) {
  const int64_t cols = sizes.cols;
  const at::ScalarType dtype = inputs.test_case().dtype;
  Tensors outputs;
  for (const bool subtract_mean : {false, true}) {
    for (const Tensor& residual :
         {inputs.normal_fp32({kRows, cols}), inputs.normal({kRows, cols})}) {
      const NormWeights weights{
          inputs.weight(inputs.normal_fp32({cols})),
          subtract_mean ? inputs.weight(inputs.normal_fp32({cols})) : Weight{}, subtract_mean,
          1e-2};
      const Tensor delta = inputs.input(inputs.normal({kRows, cols}));
      const NormOutput normed = add_norm(inputs.input(residual), delta, weights, dtype);
      outputs.insert(outputs.end(), {normed.sum, normed.y});
    }
  }
  return inputs.backward_and_collect(outputs);
}

Tensors exercise_activation(RandomInputs& inputs, CheckSizes sizes) {
  const int64_t cols = sizes.cols;
  using enum Activation;
  Tensors outputs;
  for (const Activation function : {kSilu, kGeluTanh, kGelu, kRelu, kQuickGelu}) {
    const Tensor x = inputs.input(inputs.normal({3, 2 * cols}));
    outputs.push_back(activation(x, function, function != kRelu));
  }
  return inputs.backward_and_collect(outputs);
}

Tensors exercise_cross_entropy(RandomInputs& inputs, CheckSizes sizes) {
  const int64_t cols = sizes.cols;
  const at::ScalarType dtype = inputs.test_case().dtype;
  const CrossEntropyOptions all{.label_smoothing = 0.1, .z_loss = 0.01, .softcap = 4};
  Tensors results;
  for (const Tensor& logits : {inputs.normal_fp32({3, 8 * cols}, 3), inputs.normal({3, cols}, 3)}) {
    const Tensor targets = inputs.ids(3, cols);
    const CrossEntropyResult scored =
        cross_entropy_in_place(logits, targets, inputs.normal_fp32({3}), dtype,
                               results.empty() ? CrossEntropyOptions{} : all);
    results.insert(results.end(), {scored.scores, scored.grad});
  }
  return results;
}

Tensors exercise_divergence(RandomInputs& inputs, CheckSizes sizes) {
  const int64_t cols = sizes.cols;
  const at::ScalarType dtype = inputs.test_case().dtype;
  Tensors results;
  for (const double beta : {0.0, 0.3, 1.0}) {
    const Tensor student = inputs.normal_fp32({2, cols}, 2);
    const DivergenceResult found =
        divergence_in_place(student, inputs.normal_fp32({2, cols}, 2), beta, 4, dtype);
    results.insert(results.end(), {found.losses, found.grad});
  }
  return results;
}

/// Each run is {key count, the first query of its first key, the end of its queries}. The keys are
/// causal if `causal`, and a run with no queries is a gap.
ColumnMask mask_of(std::initializer_list<std::array<int32_t, 3>> runs, bool causal,
                   const MaskLayout& layout, at::Device device) {
  std::vector<int32_t> first;
  std::vector<int32_t> end;
  for (const auto& [keys, query, query_end] : runs) {
    for (int32_t key = 0; key < keys; ++key) {
      first.push_back(query + (causal ? key : 0));
      const int64_t window_end = layout.window > 0 ? first.back() + layout.window : query_end;
      end.push_back(static_cast<int32_t>(std::min<int64_t>(query_end, window_end)));
    }
  }
  return ColumnMask::create(device, first, end, layout);
}

/// Not the usual 1 / sqrt(dim), which a kernel might hard-code, but of similar size.
double scale_for(int64_t dim) { return 1.2 / std::sqrt(dim); }

/// Packed documents, sliding windows, and a prompt that two completions share.
Tensors exercise_attention(RandomInputs& inputs, CheckSizes sizes) {
  const int64_t dim = sizes.head_dim;
  const at::Device device = inputs.test_case().device;
  const double scale = scale_for(dim);
  Tensors outputs;
  for (const ColumnMask& mask :
       {mask_of({{21, 0, 21}, {1, 21, 22}, {18, 22, 40}}, true, {40}, device),
        mask_of({{33, 0, 33}, {7, 33, 40}}, true, {40, 9}, device),
        mask_of({{13, 0, 40}, {16, 13, 29}, {11, 29, 40}}, true, {40}, device)}) {
    outputs.push_back(
        attention(inputs.input(inputs.normal({40, 8 * dim})), {4, 2, dim, scale, mask}));
  }
  AttentionOptions with_sinks{4, 2, dim, scale, mask_of({{21, 0, 21}}, true, {21}, device)};
  with_sinks.sinks = inputs.weight(inputs.normal_fp32({4}));
  outputs.push_back(attention(inputs.input(inputs.normal({21, 8 * dim})), with_sinks));
  return inputs.backward_and_collect(outputs);
}

/// Decode in a KV cache with gaps, without and with a shared prefix.
Tensors exercise_cached_attention(RandomInputs& inputs, CheckSizes sizes) {
  const int64_t dim = sizes.head_dim;
  const at::Device device = inputs.test_case().device;
  const MaskLayout layout{.queries = 3, .cached = true, .decoding = true};
  // Over a long cache, flash attention takes its split-KV path.
  const double scale = scale_for(dim);
  const int32_t many = dim == 128 ? 17 : 600;
  Tensors outputs;
  for (const ColumnMask& mask :
       {mask_of({{9, 0, 1}, {4, 0, 0}, {20, 1, 2}, {2, 0, 0}, {5, 2, 3}}, false, layout, device),
        mask_of({{many, 0, 3}, {5, 0, 1}, {3, 0, 0}, {8, 1, 2}, {7, 2, 3}}, false, layout,
                device)}) {
    const Tensor q = inputs.normal({3, 4 * dim});
    outputs.push_back(cached_attention(q, inputs.normal({mask.first.numel(), 4 * dim}),
                                       {4, 2, dim, scale, mask}));
  }
  return outputs;
}

Tensors exercise_adamw(RandomInputs& inputs, CheckSizes sizes) {
  const int64_t count = 9 * sizes.cols;
  const at::ScalarType dtype = inputs.test_case().dtype;
  const Tensor start = inputs.normal_fp32({count}) / 3;
  const Tensor grad = inputs.normal_fp32({count});
  const Tensor mean = inputs.normal_fp32({count});
  const AdamWBuffers buffers = AdamWBuffers::from_fp32(start, dtype, grad, mean, grad.square());
  adamw(buffers, {0.99F, 0.9F, 0.95F, 0.1F, 0.05F, 0.1F, 1.3F, 1e-3F}, inputs.normal_fp32({1}));
  return {buffers.weight.read() - start, buffers.weight.value, grad, mean, buffers.exp_avg_sq};
}

Tensors exercise_quantized_moment(RandomInputs& inputs, CheckSizes sizes) {
  const int64_t blocks = sizes.cols;
  Tensors results;
  for (const bool second_moment : {false, true}) {
    const Tensor drawn = inputs.normal_fp32({blocks * kMomentBlock});
    const Tensor values = second_moment ? drawn.square() : drawn;
    const QuantizedMoment moment{empty(values.sizes(), values.options().dtype(at::kByte)),
                                 inputs.normal_fp32({blocks}), second_moment};
    quantize_moment(moment, values, 5);
    // The last bit of a sqrt may move a level by one. The offset keeps that within the tolerance.
    const Tensor quantized =
        moment.data.view(second_moment ? at::kByte : at::kChar).to(at::kFloat) + 0x1p13;
    const Tensor any = inputs.ids(values.numel(), 256).to(at::kByte);
    results.insert(results.end(), {quantized, moment.scales,
                                   dequantize_moment({any, moment.scales, second_moment})});
  }
  return results;
}

Tensors exercise_quantized(RandomInputs& inputs, CheckSizes sizes) {
  const int64_t cols = sizes.cols;
  const OpTestCase& test_case = inputs.test_case();
  constexpr int64_t kOutputs = 40;
  Tensors results;
  for (const QuantFormat format :
       {QuantFormat{QuantType::kNf4, 32, true}, QuantFormat{QuantType::kInt4, 64},
        QuantFormat{QuantType::kInt8, 0}}) {
    QuantizedMatrix w(kOutputs, cols, format, test_case.device);
    w.quantize_rows(0, inputs.normal({kOutputs, cols}).cpu());
    results.push_back(w.dequantize_rows(1, kOutputs - 1, test_case.dtype));
    for (const auto& [rows, transposed] : {std::pair{kRows, true}, {7, true}, {kRows, false}}) {
      results.push_back(inputs.normal({rows, transposed ? kOutputs : cols}));
      gemm_into(results.back(), inputs.normal({rows, transposed ? cols : kOutputs}), w, transposed);
    }
  }
  return results;
}

/// The reference runs in the kernel's dtype too. The rounding residual is the most sensitive test.
Tensors exercise_fake_quant(RandomInputs& inputs, CheckSizes sizes) {
  const int64_t cols = sizes.cols;
  const at::ScalarType dtype = inputs.test_case().input_dtype;
  const Tensor x = inputs.normal_fp32({kRows, cols}).to(dtype);
  return {fake_quantize_rows(x) - x, fake_quantize_weight(x, 4, 32) - x,
          fake_quantize_weight(x.t(), 4, 8) - x.t()};
}

/// Blocks differ in magnitude, to expose a misplaced scale.
template <bool kBlockwise>
Tensors exercise_fp8(RandomInputs& inputs, CheckSizes sizes) {
  const int64_t cols = sizes.cols;
  const auto uneven = [&](int64_t rows) {
    Tensor x = inputs.normal({rows, cols});
    x.slice(0, 128).mul_(4);
    x.slice(1, 128, 256).mul_(2);
    return x;
  };
  Tensors outputs;
  for (const Fp8::Format format : {Fp8::kE4m3, Fp8::kHybrid}) {
    const Tensor x = inputs.input(uneven(150));
    const Weight weight = inputs.weight(uneven(200));
    outputs.push_back(linear(x, {.weight = weight, .fp8 = {format, kBlockwise}}));
  }
  return inputs.backward_and_collect(outputs);
}

Tensors exercise_sparse_attention(RandomInputs& inputs, CheckSizes sizes) {
  const int64_t cols = sizes.cols;
  constexpr int64_t kKeys = 150;
  const int64_t heads = cols > 64 ? 67 : 3;
  const int64_t dim = std::min<int64_t>(cols, 80);
  const Tensor q = inputs.input(inputs.normal({kRows, heads * dim}));
  const Tensor rows = inputs.input(inputs.normal({kKeys, dim}));
  const Tensor chosen = (inputs.ids(kRows * 130, kKeys + 30) - 30).clamp_min(-1).to(at::kInt);
  return inputs.backward_and_collect({sparse_attention(
      q, rows, chosen.view({kRows, -1}),
      {dim - 4, 1 / std::sqrt(dim), inputs.weight(inputs.normal_fp32({heads}))})});
}

Tensors exercise_expert_rows(RandomInputs& inputs, CheckSizes sizes) {
  const int64_t cols = sizes.cols;
  const GateOptions gate{.alpha = 1.5, .limit = 1.25, .offset = 1};
  const Tensor x = inputs.normal({kRows, 2 * cols});
  const Tensor scales = inputs.normal_fp32({kRows});
  const Tensor grad_scales = inputs.normal_fp32({kRows});
  const Tensor grad_x = gate_backward(x, scales, gate, inputs.normal({kRows, cols}), grad_scales);
  return {gate_forward(x, scales, gate), grad_x, grad_scales,
          sum_rows(x, inputs.ids(24, kRows + 1).view({8, 3}) - 1)};
}

Documents two_documents(at::Device device) {
  std::vector<int64_t> positions;
  for (const int64_t length : {kRows, int64_t{2}}) {
    for (int64_t position = 0; position < length; ++position) positions.push_back(position);
  }
  return Documents::from_positions(positions, device);
}

Tensors exercise_scan(RandomInputs& inputs, CheckSizes sizes) {
  const int64_t dim = std::min<int64_t>(sizes.cols, 52);
  const at::Device device = inputs.test_case().device;
  constexpr int64_t kTokens = kRows + 2;
  const auto rows = [&](int64_t heads) {
    return inputs.input(inputs.normal({kTokens, heads, dim}, 0.125));
  };
  Tensors outputs;
  for (const bool delta_rule : {false, true}) {
    const ScanInputs x{rows(1), rows(1), rows(2),
                       inputs.input(inputs.normal_fp32({kTokens, 2}).abs().neg()),
                       inputs.input(inputs.normal_fp32({kTokens, 2}).sigmoid())};
    outputs.push_back(scan(x, delta_rule, two_documents(device)));
  }
  return inputs.backward_and_collect(outputs);
}

Tensors exercise_column_sum(RandomInputs& inputs, CheckSizes sizes) {
  const Tensor sums = inputs.normal_fp32({sizes.cols});
  add_column_sums(sums, inputs.normal({130, sizes.cols}));
  return {sums};
}

Tensors exercise_rope(RandomInputs& inputs, CheckSizes sizes) {
  const Tensor x = inputs.input(inputs.normal({kRows, 6 * sizes.cols}));
  return inputs.backward_and_collect(
      {rope(x, inputs.normal_fp32({kRows, 2 * sizes.cols}), 2),
       rope(x, inputs.normal_fp32({kRows, 8}), 2, {2 * sizes.cols, 0, false}),
       rope(x, inputs.normal_fp32({kRows, 18}), 1, {2 * sizes.cols, 8, true})});
}

Tensors exercise_dropout(RandomInputs& inputs, CheckSizes sizes) {
  const Tensor x = inputs.input(inputs.normal({kRows, sizes.cols}));
  return inputs.backward_and_collect({dropout(x, inputs.dropout(0.25, kRows))});
}

Tensors exercise_sum_of_squares(RandomInputs& inputs, CheckSizes sizes) {
  const Tensor total = inputs.normal_fp32({1});
  add_sum_of_squares(total, inputs.normal({9 * sizes.cols}));
  return {total};
}

Tensors exercise_stochastic_add(RandomInputs& inputs, CheckSizes sizes) {
  const Tensor sum = inputs.normal_fp32({9 * sizes.cols}).to(at::kBFloat16);
  stochastic_add(sum, inputs.normal_fp32({9 * sizes.cols}), 5);
  return {sum};
}

Tensors exercise_causal_conv1d(RandomInputs& inputs, CheckSizes sizes) {
  const Tensor x = inputs.input(inputs.normal({kRows + 2, sizes.cols}));
  return inputs.backward_and_collect(
      {causal_conv1d(x, inputs.input(inputs.normal_fp32({4, sizes.cols})),
                     two_documents(inputs.test_case().device))});
}

constexpr KernelSupport kNoKernel;
constexpr KernelSupport kCpuDtypes{.fp32 = true, .bf16 = true};
constexpr KernelSupport kAllDtypes{.fp32 = true, .bf16 = true, .fp16 = true};
constexpr KernelSupport kVendorGemm{.fp32 = true, .bf16 = true, .fp16 = true, .from_vendor = true};
constexpr KernelSupport kVendorFlash{.bf16 = true, .fp16 = true, .from_vendor = true};
constexpr KernelSupport kVendorFp8{.bf16 = true, .from_vendor = true};

constexpr std::string_view kReferenceFallback = "its slower reference implementation";
constexpr std::string_view kTiledFallback = "its much slower reference implementation, in tiles";
constexpr std::string_view kFp8Fallback = "emulating FP8 with a regular GEMM";

using enum CheckTime;

constexpr auto kDescriptors = std::to_array<OpDescriptor>({
    // op, name, CPU kernel, GPU kernel, when it is checked, self-check, fallback
    {Op::kGemm, "gemm", kAllDtypes, kVendorGemm, kStartup, exercise_gemm, kReferenceFallback},
    {Op::kColumnSum, "column_sum", kCpuDtypes, kAllDtypes, kStartup, exercise_column_sum,
     kReferenceFallback},
    {Op::kNorm, "norm", kCpuDtypes, kAllDtypes, kStartup, exercise_norm, kReferenceFallback},
    {Op::kRope, "rope", kCpuDtypes, kAllDtypes, kStartup, exercise_rope, kReferenceFallback},
    {Op::kActivation, "activation", kCpuDtypes, kAllDtypes, kStartup, exercise_activation,
     kReferenceFallback},
    {Op::kDropout, "dropout", kCpuDtypes, kAllDtypes, kStartup, exercise_dropout,
     kReferenceFallback},
    {Op::kCrossEntropy, "cross_entropy", kCpuDtypes, kAllDtypes, kStartup, exercise_cross_entropy,
     kReferenceFallback},
    {Op::kDivergence, "divergence", kCpuDtypes, kAllDtypes, kStartup, exercise_divergence,
     kReferenceFallback},
    {Op::kAttention, "attention", kCpuDtypes, kVendorFlash, kStartup, exercise_attention,
     kTiledFallback},
    {Op::kCachedAttention, "cached_attention", kCpuDtypes, kVendorFlash, kStartup,
     exercise_cached_attention, kTiledFallback},
    {Op::kAdamW, "adamw", kCpuDtypes, kAllDtypes, kStartup, exercise_adamw, kReferenceFallback},
    {Op::kSumOfSquares, "sum_of_squares", kCpuDtypes, kAllDtypes, kStartup, exercise_sum_of_squares,
     kReferenceFallback},
    {Op::kStochasticAdd, "add_rounded", kCpuDtypes, kAllDtypes, kStartup, exercise_stochastic_add,
     kReferenceFallback},
    {Op::kQuantizedMoment, "moment_codes", kCpuDtypes, kAllDtypes, kStartup,
     exercise_quantized_moment, kReferenceFallback},
    {Op::kQuantized, "quantized", kCpuDtypes, kAllDtypes, kFirstUse, exercise_quantized,
     kReferenceFallback},
    {Op::kFp8, "fp8", kCpuDtypes, kVendorFp8, kFirstUse, exercise_fp8<false>, kFp8Fallback},
    {Op::kFp8Blocks, "fp8_blocks", kCpuDtypes, kVendorFp8, kFirstUse, exercise_fp8<true>,
     kFp8Fallback},
    {Op::kExpertRows, "expert_rows", kCpuDtypes, kNoKernel, kFirstUse, exercise_expert_rows,
     kReferenceFallback},
    {Op::kCausalConv1d, "causal_conv1d", kCpuDtypes, kNoKernel, kFirstUse, exercise_causal_conv1d,
     kReferenceFallback},
    {Op::kScan, "scan", kCpuDtypes, kNoKernel, kFirstUse, exercise_scan, kReferenceFallback},
    {Op::kSparseAttention, "sparse_attention", kCpuDtypes, kNoKernel, kFirstUse,
     exercise_sparse_attention, kTiledFallback},
    {Op::kFakeQuant, "fake_quant", kCpuDtypes, kNoKernel, kFirstUse, exercise_fake_quant,
     kReferenceFallback},
});

consteval bool has_one_complete_row_per_op() {
  std::array<int, static_cast<size_t>(Op::kCount)> rows{};
  for (const OpDescriptor& row : kDescriptors) {
    if (row.name.empty() || row.fallback.empty()) return false;
    ++rows.at(static_cast<size_t>(row.op));
  }
  return std::ranges::all_of(rows, [](int count) { return count == 1; });
}

static_assert(has_one_complete_row_per_op(),
              "Each Op needs exactly one row in kDescriptors, with a name and a fallback.");

}  // namespace

std::span<const OpDescriptor> op_descriptors() { return kDescriptors; }

const OpDescriptor& descriptor_of(Op op) {
  return *std::ranges::find(kDescriptors, op, &OpDescriptor::op);
}

}  // namespace burnish::ops
