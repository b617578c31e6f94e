#include "burnish/ops/runtime/self_check.h"

#include <ATen/Context.h>

#include <algorithm>
#include <iterator>

#include "burnish/core/error.h"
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

Tensors try_gemm(RandomInputs& draws, int64_t width) {
  const Tensor x = draws.normal({kRows, width});
  const Tensor weight = draws.normal({40, width});
  const Tensor y = gemm(x, weight.t(), {.bias = draws.normal_fp32({40}), .alpha = 0.5});
  const Tensor grad_y = draws.normal({kRows, 40});
  const Tensor sum = draws.normal_fp32({40, width}, 5);
  gemm_into(sum, grad_y.t(), x, {.accumulate = true});
  const Tensor logits = draws.normal_fp32({kRows, 48});
  gemm_into(logits.narrow(1, 0, 40), x, weight.t());
  return {y, sum, logits, gemm(grad_y, weight), gemm(x.narrow(0, 0, 1), weight.t())};
}

Tensors try_norm(RandomInputs& draws, int64_t width, at::ScalarType type) {
  Tensors outputs;
  for (const bool centred : {false, true}) {
    for (const Tensor& stream : {draws.normal_fp32({kRows, width}), draws.normal({kRows, width})}) {
      const NormWeights weights{draws.weight(draws.normal_fp32({width})),
                                centred ? draws.weight(draws.normal_fp32({width})) : Weight{},
                                centred, 1e-2};
      const Tensor delta = draws.input(draws.normal({kRows, width}));
      const NormOutput normed = add_norm(draws.input(stream), delta, weights, type);
      outputs.insert(outputs.end(), {normed.sum, normed.y});
    }
  }
  return draws.backward_and_collect(outputs);
}

Tensors try_activation(RandomInputs& draws, int64_t width) {
  using enum Activation;
  Tensors outputs;
  for (const Activation function : {kSilu, kGeluTanh, kGelu, kRelu, kQuickGelu}) {
    const Tensor x = draws.input(draws.normal({3, 2 * width}));
    outputs.push_back(activation(x, function, function != kRelu));
  }
  return draws.backward_and_collect(outputs);
}

Tensors try_cross_entropy(RandomInputs& draws, int64_t width, at::ScalarType type) {
  const CrossEntropyOptions all{.label_smoothing = 0.1, .z_loss = 0.01, .softcap = 4};
  Tensors results;
  for (const Tensor& logits : {draws.normal_fp32({3, 8 * width}, 3), draws.normal({3, width}, 3)}) {
    const Tensor targets = draws.ids(3, width);
    const CrossEntropyResult scored =
        cross_entropy_in_place(logits, targets, draws.normal_fp32({3}), type,
                               results.empty() ? CrossEntropyOptions{} : all);
    results.insert(results.end(), {scored.scores, scored.grad});
  }
  return results;
}

Tensors try_divergence(RandomInputs& draws, int64_t width, at::ScalarType type) {
  Tensors results;
  for (const double beta : {0.0, 0.3, 1.0}) {
    const Tensor student = draws.normal_fp32({2, width}, 2);
    const DivergenceResult found =
        divergence_in_place(student, draws.normal_fp32({2, width}, 2), beta, 4, type);
    results.insert(results.end(), {found.losses, found.grad});
  }
  return results;
}

/// Each run is {keys, the first query that sees its first key, the end of those that see any}. The
/// keys are seen in causal order if `rising`, and a run with no queries is a gap.
ColumnMask mask_of(std::initializer_list<std::array<int32_t, 3>> runs, bool rising,
                   const MaskLayout& layout, at::Device device) {
  std::vector<int32_t> first;
  std::vector<int32_t> end;
  for (const auto& [keys, query, query_end] : runs) {
    for (int32_t key = 0; key < keys; ++key) {
      first.push_back(query + (rising ? key : 0));
      const int64_t reach = layout.window > 0 ? first.back() + layout.window : query_end;
      end.push_back(static_cast<int32_t>(std::min<int64_t>(query_end, reach)));
    }
  }
  return ColumnMask::create(device, first, end, layout);
}

/// Not the usual 1 / sqrt(dim), which a kernel might assume, and with scores of like spread.
double scale_for(int64_t dim) { return 1.2 / std::sqrt(dim); }

/// Packed documents, windows, and a prompt that two answers share.
Tensors try_attention(RandomInputs& draws, int64_t dim, at::Device device) {
  const double scale = scale_for(dim);
  Tensors outputs;
  for (const ColumnMask& mask :
       {mask_of({{21, 0, 21}, {1, 21, 22}, {18, 22, 40}}, true, {40}, device),
        mask_of({{33, 0, 33}, {7, 33, 40}}, true, {40, 9}, device),
        mask_of({{13, 0, 40}, {16, 13, 29}, {11, 29, 40}}, true, {40}, device)}) {
    outputs.push_back(
        attention(draws.input(draws.normal({40, 8 * dim})), {4, 2, dim, scale, mask}));
  }
  AttentionOptions rare{4, 2, dim, scale, mask_of({{21, 0, 21}}, true, {21}, device)};
  rare.sinks = draws.weight(draws.normal_fp32({4}));
  outputs.push_back(attention(draws.input(draws.normal({21, 8 * dim})), rare));
  return draws.backward_and_collect(outputs);
}

/// One new token a row, in a cache with gaps, and then with a shared prefix too.
Tensors try_cached_attention(RandomInputs& draws, int64_t dim, at::Device device) {
  const MaskLayout layout{.queries = 3, .cached = true, .decoding = true};
  // Over a long cache, flash attention splits the keys among blocks and merges their results.
  const double scale = scale_for(dim);
  const int32_t many = dim == 128 ? 17 : 600;
  Tensors outputs;
  for (const ColumnMask& mask :
       {mask_of({{9, 0, 1}, {4, 0, 0}, {20, 1, 2}, {2, 0, 0}, {5, 2, 3}}, false, layout, device),
        mask_of({{many, 0, 3}, {5, 0, 1}, {3, 0, 0}, {8, 1, 2}, {7, 2, 3}}, false, layout,
                device)}) {
    const Tensor q = draws.normal({3, 4 * dim});
    outputs.push_back(
        cached_attention(q, draws.normal({mask.first.numel(), 4 * dim}), {4, 2, dim, scale, mask}));
  }
  return outputs;
}

Tensors try_adamw(RandomInputs& draws, int64_t count, at::ScalarType type) {
  const Tensor start = draws.normal_fp32({count}) / 3;
  const Tensor grad = draws.normal_fp32({count});
  const Tensor mean = draws.normal_fp32({count});
  const AdamWBuffers buffers = AdamWBuffers::from_fp32(start, type, grad, mean, grad.square());
  adamw(buffers, {0.99F, 0.9F, 0.95F, 0.1F, 0.05F, 0.1F, 1.3F, 1e-3F}, draws.normal_fp32({1}));
  return {buffers.weight.read() - start, buffers.weight.value, grad, mean, buffers.exp_avg_sq};
}

Tensors try_moment_codes(RandomInputs& draws, int64_t blocks) {
  Tensors results;
  for (const bool squares : {false, true}) {
    const Tensor drawn = draws.normal_fp32({blocks * kMomentBlock});
    const Tensor values = squares ? drawn.square() : drawn;
    const QuantizedMoment moment{empty(values.sizes(), values.options().dtype(at::kByte)),
                                 draws.normal_fp32({blocks}), squares};
    quantize_moment(moment, values, 5);
    // The last bit of a root may tip a code. That is within the tolerance beside this offset.
    const Tensor codes = moment.data.view(squares ? at::kByte : at::kChar).to(at::kFloat) + 0x1p13;
    const Tensor any = draws.ids(values.numel(), 256).to(at::kByte);
    results.insert(results.end(),
                   {codes, moment.scales, dequantize_moment({any, moment.scales, squares})});
  }
  return results;
}

Tensors try_quantized(RandomInputs& draws, int64_t width, const OpTestCase& trial) {
  constexpr int64_t kOutputs = 40;
  Tensors results;
  for (const QuantFormat format :
       {QuantFormat{QuantType::kNf4, 32, true}, QuantFormat{QuantType::kInt4, 64},
        QuantFormat{QuantType::kInt8, 0}}) {
    QuantizedMatrix w(kOutputs, width, format, trial.device);
    w.quantize_rows(0, draws.normal({kOutputs, width}).cpu());
    results.push_back(w.dequantize_rows(1, kOutputs - 1, trial.dtype));
    for (const auto& [rows, transposed] : {std::pair{kRows, true}, {7, true}, {kRows, false}}) {
      results.push_back(draws.normal({rows, transposed ? kOutputs : width}));
      gemm_into(results.back(), draws.normal({rows, transposed ? width : kOutputs}), w, transposed);
    }
  }
  return results;
}

/// The twin works in the kernel's type too, and what rounding took off shows a fault best.
Tensors try_fake_quant(RandomInputs& draws, int64_t width, at::ScalarType type) {
  const Tensor x = draws.normal_fp32({kRows, width}).to(type);
  return {fake_quantize_rows(x) - x, fake_quantize_weight(x, 4, 32) - x,
          fake_quantize_weight(x.t(), 4, 8) - x.t()};
}

/// Rows and columns differ in size, so that a scale in the wrong place shows.
Tensors try_fp8(RandomInputs& draws, int64_t width, bool blockwise) {
  const auto uneven = [&](int64_t rows) {
    const Tensor x = draws.normal({rows, width});
    x.slice(0, 128).mul_(4);
    x.slice(1, 128, 256).mul_(2);
    return x;
  };
  Tensors outputs;
  for (const Fp8::Format format : {Fp8::kE4m3, Fp8::kHybrid}) {
    const Tensor x = draws.input(uneven(150));
    const Weight weight = draws.weight(uneven(200));
    outputs.push_back(linear(x, {.weight = weight, .fp8 = {format, blockwise}}));
  }
  return draws.backward_and_collect(outputs);
}

Tensors try_sparse_attention(RandomInputs& draws, int64_t width) {
  constexpr int64_t kKeys = 150;
  const int64_t heads = width > 64 ? 67 : 3;
  const int64_t dim = std::min<int64_t>(width, 80);
  const Tensor q = draws.input(draws.normal({kRows, heads * dim}));
  const Tensor rows = draws.input(draws.normal({kKeys, dim}));
  const Tensor chosen = (draws.ids(kRows * 130, kKeys + 30) - 30).clamp_min(-1).to(at::kInt);
  return draws.backward_and_collect(
      {sparse_attention(q, rows, chosen.view({kRows, -1}),
                        {dim - 4, 1 / std::sqrt(dim), draws.weight(draws.normal_fp32({heads}))})});
}

Tensors try_expert_rows(RandomInputs& draws, int64_t width) {
  const GateOptions gate{.alpha = 1.5, .limit = 1.25, .offset = 1};
  const Tensor x = draws.normal({kRows, 2 * width});
  const Tensor scales = draws.normal_fp32({kRows});
  const Tensor grad_scales = draws.normal_fp32({kRows});
  const Tensor grad_x = gate_backward(x, scales, gate, draws.normal({kRows, width}), grad_scales);
  return {gate_forward(x, scales, gate), grad_x, grad_scales,
          sum_rows(x, draws.ids(24, kRows + 1).view({8, 3}) - 1)};
}

Documents two_documents(at::Device device) {
  std::vector<int64_t> positions;
  for (const int64_t length : {kRows, int64_t{2}}) {
    for (int64_t position = 0; position < length; ++position) positions.push_back(position);
  }
  return Documents::from_positions(positions, device);
}

Tensors try_scan(RandomInputs& draws, int64_t dim, at::Device device) {
  constexpr int64_t kTokens = kRows + 2;
  const auto rows = [&](int64_t heads) {
    return draws.input(draws.normal({kTokens, heads, dim}, 0.125));
  };
  Tensors outputs;
  for (const bool corrects : {false, true}) {
    const ScanInputs x{rows(1), rows(1), rows(2),
                       draws.input(draws.normal_fp32({kTokens, 2}).abs().neg()),
                       draws.input(draws.normal_fp32({kTokens, 2}).sigmoid())};
    outputs.push_back(scan(x, corrects, two_documents(device)));
  }
  return draws.backward_and_collect(outputs);
}

Tensors attempt(Op op, const OpTestCase& trial, int64_t width, int64_t head_dim) {
  RandomInputs draws(trial);
  switch (op) {
    case Op::kGemm: return try_gemm(draws, width);
    case Op::kColumnSum: {
      const Tensor sums = draws.normal_fp32({width});
      add_column_sums(sums, draws.normal({130, width}));
      return {sums};
    }
    case Op::kNorm: return try_norm(draws, width, trial.dtype);
    case Op::kRope: {
      const Tensor x = draws.input(draws.normal({kRows, 6 * width}));
      return draws.backward_and_collect(
          {rope(x, draws.normal_fp32({kRows, 2 * width}), 2),
           rope(x, draws.normal_fp32({kRows, 8}), 2, {2 * width, 0, false}),
           rope(x, draws.normal_fp32({kRows, 18}), 1, {2 * width, 8, true})});
    }
    case Op::kActivation: return try_activation(draws, width);
    case Op::kDropout: {
      const Tensor x = draws.input(draws.normal({kRows, width}));
      return draws.backward_and_collect({dropout(x, draws.dropout(0.25, kRows))});
    }
    case Op::kCrossEntropy: return try_cross_entropy(draws, width, trial.dtype);
    case Op::kDivergence: return try_divergence(draws, width, trial.dtype);
    case Op::kAttention: return try_attention(draws, head_dim, trial.device);
    case Op::kCachedAttention: return try_cached_attention(draws, head_dim, trial.device);
    case Op::kAdamW: return try_adamw(draws, 9 * width, trial.dtype);
    case Op::kSumOfSquares: {
      const Tensor total = draws.normal_fp32({1});
      add_sum_of_squares(total, draws.normal({9 * width}));
      return {total};
    }
    case Op::kStochasticAdd: {
      const Tensor sum = draws.normal_fp32({9 * width}).to(at::kBFloat16);
      stochastic_add(sum, draws.normal_fp32({9 * width}), 5);
      return {sum};
    }
    case Op::kQuantizedMoment: return try_moment_codes(draws, width);
    case Op::kQuantized: return try_quantized(draws, width, trial);
    case Op::kFp8:
    case Op::kFp8Blocks: return try_fp8(draws, width, op == Op::kFp8Blocks);
    case Op::kExpertRows: return try_expert_rows(draws, width);
    case Op::kCausalConv1d: {
      const Tensor x = draws.input(draws.normal({kRows + 2, width}));
      return draws.backward_and_collect({causal_conv1d(
          x, draws.input(draws.normal_fp32({4, width})), two_documents(trial.device))});
    }
    case Op::kScan: return try_scan(draws, std::min<int64_t>(width, 52), trial.device);
    case Op::kSparseAttention: return try_sparse_attention(draws, width);
    case Op::kFakeQuant: return try_fake_quant(draws, width, trial.input_dtype);
  }
  return {};
}

}  // namespace

std::string self_check(Op op, at::Device device, at::ScalarType type, int64_t head_dim,
                       void (*take_kernel)(bool)) {
  // Well above rounding, since a false alarm costs speed, and far below what a fault does.
  const double tolerance = 0x1p-13 + 6 * unit_roundoff(type);

  const at::NoTF32Guard exact_fp32;
  try {
    // One width for whole vectors over several warps, and one for the path that takes any.
    std::vector<std::pair<int64_t, int64_t>> sizes{{328, 64}, {13, 128}};
    if (head_dim > 0) sizes = {{0, head_dim}};
    for (const auto& [width, dim] : sizes) {
      take_kernel(false);
      const Tensors expected = attempt(op, {type, at::kFloat, true}, width, dim);
      take_kernel(true);
      const Tensors actual = attempt(op, {type, type, false, device}, width, dim);
      for (size_t i = 0; i < expected.size(); ++i) {
        const double error = relative_error(actual.at(i), expected[i]);
        if (error > tolerance)
          return formatted("result {} is off by {:.2g} of its size.", i, error);
      }
    }
  } catch (const std::exception& error) {
    const std::string_view text = error.what();
    return formatted("an error, \"{}\".", text.substr(0, text.find('\n')));
  }
  return {};
}

}  // namespace burnish::ops
