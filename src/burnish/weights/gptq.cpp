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

std::vector<data::Batch> batches_of(const std::vector<generate::Tokens>& rows, int64_t tokens) {
  std::vector<data::Batch> batches;
  for (const generate::Tokens& row : rows) {
    if (batches.empty() || batches.back().size() + std::ssize(row) > tokens) batches.emplace_back();
    batches.back().append(row);
  }
  return batches;
}

}  // namespace

Gptq::Gptq(const Tensor& moments) {
  constexpr double kTiny = 1e-20;
  require(moments.isfinite().all().item<bool>(),
          "The model's activations are not finite on the calibration data. Check its weights.");
  const Tensor unit = moments / moments.diagonal().mean().clamp_min(kTiny);
  hessian_diag_ = unit.diagonal().clone();
  act_order_ = hessian_diag_.argsort(true, 0, true);
  // The Cholesky factor in reverse order, turned back, is the inverse of that of the inverse.
  const Tensor reversed = act_order_.flip(0);
  const Tensor ordered = unit.index_select(0, reversed).index_select(1, reversed);
  const Tensor identity = at::eye(unit.size(0), unit.options());
  for (const double damping : {0.01, 0.1, 1.0}) {
    const auto [lower, fault] = at::linalg_cholesky_ex(ordered.add(identity, damping));
    if (fault.item<int>() != 0) continue;
    const Tensor upper = at::linalg_solve_triangular(lower.flip({0, 1}), identity, true);
    inverse_factor_ = (upper / upper.diagonal().unsqueeze(1)).contiguous();
    return;
  }
  throw RunError("GPTQ could not factor a layer's inputs. Use more calibration data, or int4.");
}

Tensor Gptq::search_scales(const Tensor& matrix, const QuantScheme& scheme) const {
  constexpr int64_t kRows = 64;
  Tensor all = scheme.scales(matrix);
  kernels::cpu::for_each_range(matrix.size(0), kRows, [&](int64_t begin, int64_t end) {
    const Tensor rows = matrix.slice(0, begin, end);
    const Tensor best = all.slice(0, begin, end);
    Tensor least;
    for (const double reach : {1.0, 0.95, 0.9, 0.85, 0.8, 0.75}) {
      const Tensor scales = scheme.scales(rows, reach);
      const Tensor errors = (dequantize(scheme.quantize(rows, scales), scales) - rows)
                                .square_()
                                .mul_(hessian_diag_)
                                .unflatten(1, {scales.size(1), -1})
                                .sum(2);
      if (!least.defined()) least = errors;
      best.copy_(scales.where(errors < least, best));
      least = least.minimum(errors);
    }
  });
  return all;
}

GptqResult Gptq::quantize(const Tensor& matrix, const QuantScheme& scheme) const {
  constexpr int64_t kColumns = 64;
  constexpr int64_t kRows = 512;
  const int64_t width = matrix.size(1);
  const Tensor scales = search_scales(matrix, scheme);
  const Tensor group_of = act_order_.div(width / scales.size(1), "floor");
  // A column's place takes its error, and then its code.
  const Tensor columns = matrix.t().index_select(0, act_order_).contiguous();
  const Tensor steps = scales.t().contiguous();
  for (int64_t first = 0; first < width; first += kColumns) {
    const int64_t end = std::min(first + kColumns, width);
    const Tensor errors = ops::empty({end - first, matrix.size(0)}, at::kFloat);
    kernels::cpu::for_each_range(matrix.size(0), kRows, [&](int64_t top, int64_t bottom) {
      const Tensor own = columns.slice(1, top, bottom);
      for (int64_t i = first; i < end; ++i) {
        const Tensor step = steps[group_of.const_data_ptr<int64_t>()[i]].slice(0, top, bottom);
        const Tensor codes =
            (own[i] / step).round_().clamp_(-scheme.half_range(), scheme.half_range() - 1);
        const Tensor error =
            errors[i - first].slice(0, top, bottom).copy_(own[i]).addcmul_(codes, step, -1);
        own.slice(0, i + 1, end)
            .addcmul_(inverse_factor_[i].slice(0, i + 1, end).unsqueeze(1), error, -1);
        own[i].copy_(codes);
      }
    });
    if (end < width)
      ops::gemm_into(columns.slice(0, end), inverse_factor_.slice(0, first, end).slice(1, end).t(),
                     errors, {.alpha = -1, .accumulate = true});
  }
  return {columns.index_select(0, act_order_.argsort()).t().contiguous(), scales};
}

std::map<std::string, PackedWeight> calibrate(models::Model& model,
                                              const store::StoredTensors& exact,
                                              const std::set<std::string>& names,
                                              const QuantScheme& scheme,
                                              const std::vector<generate::Tokens>& rows,
                                              const Progress& progress) {
  nn::Decoder& decoder = model.decoder();
  generate::check_sequences(decoder.spec(), rows);
  std::map<std::string, models::WeightBinding> bindings;
  for (const models::WeightBinding& binding : models::bind_weights(decoder.parameters().base()))
    bindings[binding.name] = binding;
  std::map<const nn::Linear*, Tensor> moments;
  std::map<std::string, PackedWeight> done;
  double share = 0;
  const nn::LinearInputHook watch = [&](const nn::Linear& linear, const Tensor& x) {
    progress(share);
    Tensor& sum = moments[&linear];
    if (!sum.defined()) sum = ops::zeros({x.size(1), x.size(1)}, x.options().dtype(at::kFloat));
    ops::gemm_into(sum, x.t(), x, {.accumulate = true});
  };
  decoder.run_layerwise(batches_of(rows, decoder.micro_batch_tokens()), watch, [&](int64_t layer) {
    for (const auto& [linear, sum] : std::exchange(moments, {})) {
      const Gptq gptq(sum.cpu());
      for (const nn::ParamSlice& module : linear->modules()) {
        const std::string name = module.name + ".weight";
        if (!names.contains(name)) continue;
        const auto [codes, scales] = gptq.quantize(
            store::checked_cast(exact.at(name).read_rows(0, module.rows), at::kFloat, name),
            scheme);
        bindings.at(name).fill(dequantize(codes, scales));
        done[name] = {scheme.pack(codes), scales};
      }
    }
    share =
        static_cast<double>(layer + 1) / static_cast<double>(decoder.spec().num_hidden_layers());
  });
  return done;
}

}  // namespace burnish::weights
