#include "burnish/weights/gptq.h"

#include <ATen/ops/eye.h>
#include <ATen/ops/linalg_cholesky_ex.h>
#include <ATen/ops/linalg_solve_triangular.h>

#include "burnish/core/error.h"
#include "burnish/kernels/cpu/threads.h"
#include "burnish/models/io/weight_bindings.h"
#include "burnish/ops/linear/gemm.h"
#include "burnish/store/finite.h"

namespace burnish::weights {
namespace {

std::vector<data::Batch> batches_of(const std::vector<generate::Tokens>& sequences,
                                    int64_t tokens) {
  std::vector<data::Batch> batches;
  for (const generate::Tokens& sequence : sequences) {
    if (batches.empty() || batches.back().size() + std::ssize(sequence) > tokens)
      batches.emplace_back();
    batches.back().append(sequence);
  }
  return batches;
}

}  // namespace

Gptq::Gptq(const Tensor& hessian) {
  constexpr double kTiny = 1e-20;
  require(hessian.isfinite().all().item<bool>(),
          "The model's activations are not finite on the calibration data. Check its weights.");
  const Tensor normalized = hessian / hessian.diagonal().mean().clamp_min(kTiny);
  hessian_diag_ = normalized.diagonal().clone();
  act_order_ = hessian_diag_.argsort(true, 0, true);
  // GPTQ needs the upper Cholesky factor of H^-1. That is the inverse of H's factor in reversed
  // order, flipped back.
  const Tensor reversed = act_order_.flip(0);
  const Tensor ordered = normalized.index_select(0, reversed).index_select(1, reversed);
  const Tensor identity = at::eye(normalized.size(0), normalized.options());
  for (const double damping : {0.01, 0.1, 1.0}) {
    const auto [lower, info] = at::linalg_cholesky_ex(ordered.add(identity, damping));
    if (info.item<int>() != 0) continue;
    const Tensor upper = at::linalg_solve_triangular(lower.flip({0, 1}), identity, true);
    inverse_factor_ = (upper / upper.diagonal().unsqueeze(1)).contiguous();
    return;
  }
  throw RunError("GPTQ could not factorize a layer's Hessian. Use more calibration data, or int4.");
}

Tensor Gptq::search_scales(const Tensor& matrix, const QuantScheme& scheme) const {
  constexpr int64_t kRows = 64;
  Tensor all = scheme.scales(matrix);
  kernels::cpu::for_each_range(matrix.size(0), kRows, [&](int64_t begin, int64_t end) {
    const Tensor rows = matrix.slice(0, begin, end);
    const Tensor best = all.slice(0, begin, end);
    Tensor best_errors;
    for (const double clip_ratio : {1.0, 0.95, 0.9, 0.85, 0.8, 0.75}) {
      const Tensor scales = scheme.scales(rows, clip_ratio);
      const Tensor errors = (dequantize(scheme.quantize(rows, scales), scales) - rows)
                                .square_()
                                .mul_(hessian_diag_)
                                .unflatten(1, {scales.size(1), -1})
                                .sum(2);
      if (!best_errors.defined()) best_errors = errors;
      best.copy_(scales.where(errors < best_errors, best));
      best_errors = best_errors.minimum(errors);
    }
  });
  return all;
}

GptqResult Gptq::quantize(const Tensor& matrix, const QuantScheme& scheme) const {
  constexpr int64_t kColumns = 64;
  constexpr int64_t kRows = 512;
  const int64_t in_features = matrix.size(1);
  const Tensor scales = search_scales(matrix, scheme);
  const Tensor group_of = act_order_.div(in_features / scales.size(1), "floor");
  // [in, out], in activation order. Each column is overwritten by its quantized values.
  const Tensor columns = matrix.t().index_select(0, act_order_).contiguous();
  const Tensor steps = scales.t().contiguous();
  for (int64_t first = 0; first < in_features; first += kColumns) {
    const int64_t end = std::min(first + kColumns, in_features);
    const Tensor errors = ops::empty({end - first, matrix.size(0)}, at::kFloat);
    kernels::cpu::for_each_range(matrix.size(0), kRows, [&](int64_t top, int64_t bottom) {
      const Tensor tile = columns.slice(1, top, bottom);
      for (int64_t i = first; i < end; ++i) {
        const Tensor step = steps[group_of.const_data_ptr<int64_t>()[i]].slice(0, top, bottom);
        const Tensor quantized =
            (tile[i] / step).round_().clamp_(-scheme.half_range(), scheme.half_range() - 1);
        const Tensor error =
            errors[i - first].slice(0, top, bottom).copy_(tile[i]).addcmul_(quantized, step, -1);
        tile.slice(0, i + 1, end)
            .addcmul_(inverse_factor_[i].slice(0, i + 1, end).unsqueeze(1), error, -1);
        tile[i].copy_(quantized);
      }
    });
    if (end < in_features)
      ops::gemm_into(columns.slice(0, end), inverse_factor_.slice(0, first, end).slice(1, end).t(),
                     errors, {.alpha = -1, .accumulate = true});
  }
  return {columns.index_select(0, act_order_.argsort()).t().contiguous(), scales};
}

std::map<std::string, PackedWeight> calibrate(models::Model& model,
                                              const store::StoredTensors& original,
                                              const std::set<std::string>& names,
                                              const QuantScheme& scheme,
                                              const std::vector<generate::Tokens>& sequences,
                                              const Progress& progress) {
  nn::Decoder& decoder = model.decoder();
  generate::check_sequences(decoder.spec(), sequences);
  std::map<std::string, models::WeightBinding> bindings;
  for (const models::WeightBinding& binding : models::bind_weights(decoder.parameters().base()))
    bindings[binding.name] = binding;
  std::map<const nn::Linear*, Tensor> hessians;
  std::map<std::string, PackedWeight> done;
  double fraction_done = 0;
  const nn::LinearInputHook accumulate_hessian = [&](const nn::Linear& linear, const Tensor& x) {
    progress(fraction_done);
    Tensor& sum = hessians[&linear];
    if (!sum.defined()) sum = ops::zeros({x.size(1), x.size(1)}, x.options().dtype(at::kFloat));
    ops::gemm_into(sum, x.t(), x, {.accumulate = true});
  };
  decoder.run_layerwise(
      batches_of(sequences, decoder.micro_batch_tokens()), accumulate_hessian, [&](int64_t layer) {
        for (const auto& [linear, sum] : std::exchange(hessians, {})) {
          const Gptq gptq(sum.cpu());
          for (const nn::ParamSlice& module : linear->modules()) {
            const std::string name = module.name + ".weight";
            if (!names.contains(name)) continue;
            const auto [quantized, scales] = gptq.quantize(
                store::checked_cast(original.at(name).read_rows(0, module.rows), at::kFloat, name),
                scheme);
            bindings.at(name).fill(dequantize(quantized, scales));
            done[name] = {scheme.pack(quantized), scales};
          }
        }
        fraction_done = static_cast<double>(layer + 1) /
                        static_cast<double>(decoder.spec().num_hidden_layers());
      });
  return done;
}

}  // namespace burnish::weights
