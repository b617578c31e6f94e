// Cross-entropy, alone and fused with the LM head. Each has one private op, which also returns the
// gradients when it is given per-token weights.

#include <cmath>

#include "burnish/core/error.h"
#include "burnish/dropin/support.h"
#include "burnish/ops/loss/cross_entropy.h"
#include "burnish/ops/runtime/device.h"
#include "burnish/ops/runtime/operands.h"

namespace burnish::dropin {
namespace {

using ops::TokenScore;
using NeedsGrad = std::array<bool, 3>;  // whether hidden, weight and bias need gradients

ops::CrossEntropyOptions options_of(int64_t ignore_index, double label_smoothing, double z_loss,
                                    double softcap) {
  expect(label_smoothing >= 0 && label_smoothing <= 1,
         "cross_entropy: label_smoothing is {}, but must be from 0 to 1", label_smoothing);
  expect(std::isfinite(z_loss) && z_loss >= 0 && std::isfinite(softcap) && softcap >= 0,
         "cross_entropy: z_loss is {} and softcap is {}, but each must be 0 or more", z_loss,
         softcap);
  return {.label_smoothing = label_smoothing,
          .z_loss = z_loss,
          .softcap = softcap,
          .ignore_index = ignore_index};
}

/// int64 [tokens].
Tensor targets_for(const Tensor& input, const Tensor& targets, std::string_view reduction) {
  expect(reduction == "mean" || reduction == "sum" || reduction == "none",
         "cross_entropy: reduction must be 'mean', 'sum' or 'none', but got '{}'", reduction);
  TORCH_CHECK_VALUE(
      input.dim() > 0 && input.is_floating_point() &&
          targets.sym_sizes() == input.sym_sizes().slice(0, input.dim() - 1) &&
          c10::isIntegralType(targets.scalar_type(), false) && targets.device() == input.device(),
      "cross_entropy: expected one integer target for each row of ", input.toString(), " ",
      input.sym_sizes(), ", but got ", targets.toString(), " ", targets.sym_sizes());
  return targets.to(at::kLong).flatten().contiguous();
}

/// Divides the summed loss by the number of targets, if the reduction is "mean".
Tensor from_sum(const Tensor& sum, const Tensor& ids, int64_t ignore_index,
                std::string_view reduction) {
  return reduction == "mean" ? sum / ids.ne(ignore_index).sum().clamp_min(1) : sum;
}

Tensor losses_shape(const Tensor& targets) { return shaped_like(targets, true, at::kFloat); }

std::tuple<Tensor, Tensor> score_kernel(const Tensor& logits, const Tensor& targets,
                                        const OptionalTensor& weights, int64_t ignore_index,
                                        double label_smoothing, double z_loss, double softcap) {
  const Tensor grad = weights ? ops::empty(logits.sizes(), logits.options()) : Tensor();
  const Tensor scores = ops::cross_entropy_into(
      grad, ops::with_dense_rows(logits), targets, weights ? weights->contiguous() : Tensor(),
      options_of(ignore_index, label_smoothing, z_loss, softcap));
  return {scores.select(1, TokenScore::kLoss).clone(at::MemoryFormat::Contiguous),
          or_placeholder(grad, logits)};
}

std::tuple<Tensor, Tensor> score_shapes(const Tensor& logits, const Tensor& targets,
                                        const OptionalTensor& weights, int64_t /*ignore_index*/,
                                        double /*label_smoothing*/, double /*z_loss*/,
                                        double /*softcap*/) {
  return {losses_shape(targets), shaped_like(logits, weights.has_value())};
}

Tensor cross_entropy(const Tensor& logits, const Tensor& targets, int64_t ignore_index,
                     double label_smoothing, double z_loss, double softcap,
                     std::string_view reduction) {
  const Tensor ids = targets_for(logits, targets, reduction);
  const AutocastOff no_autocast(logits);
  const auto score = [=](const Tensors& in, const Tensor& weights) {
    return call("burnish::_cross_entropy",
                {in[0], in[1], weights, ignore_index, label_smoothing, z_loss, softcap});
  };
  const auto backward = [score](const Tensors& saved, const Tensors& grads) {
    return Tensors{score(saved, grads[0])[1]};
  };
  const Tensors in{as_rows(logits), ids};
  const Tensor losses = differentiable({in[0]}, {score(in, {})[0]}, in, backward)[0];
  if (reduction == "none") return losses.view_as(targets);
  return from_sum(losses.sum(), ids, ignore_index, reduction);
}

/// The rows that have a target, or an undefined tensor if all do. This syncs with the device.
Tensor scored_rows(const Tensor& targets, int64_t vocab_size, int64_t ignore_index) {
  const Tensor host = targets.cpu();
  ops::check_targets(host, vocab_size, ignore_index);
  const int64_t* ids = ops::data<int64_t>(host);
  std::vector<int64_t> rows;
  for (int64_t row = 0; row < host.numel(); ++row) {
    if (ids[row] != ignore_index) rows.push_back(row);
  }
  return std::ssize(rows) == host.numel() ? Tensor() : ops::to_tensor(rows, targets.device());
}

using TensorTuple4 = std::tuple<Tensor, Tensor, Tensor, Tensor>;

TensorTuple4 head_kernel(const Tensor& hidden, const Tensor& weight, const OptionalTensor& bias,
                         const Tensor& targets, const OptionalTensor& weights, NeedsGrad needed,
                         int64_t ignore_index, double label_smoothing, double z_loss,
                         double softcap, double logit_scale) {
  const Tensor rows = scored_rows(targets, weight.size(0), ignore_index);
  const auto gathered = [&](const Tensor& all) {
    return rows.defined() ? all.index_select(0, rows) : all.contiguous();
  };
  const auto scattered = [&](const Tensor& part, const Tensor& all) {
    if (!rows.defined()) return part;
    return ops::zeros(all.sizes(), part.options()).index_copy_(0, rows, part);
  };
  const auto fp32 = hidden.options().dtype(at::kFloat);
  const ops::LmHead head{
      {cast(weight, hidden.scalar_type()), needed[1] ? ops::zeros(weight.sizes(), fp32) : Tensor()},
      {bias ? bias->to(at::kFloat) : Tensor(),
       needed[2] ? ops::zeros({weight.size(0)}, fp32) : Tensor()},
      logit_scale};
  const ops::CrossEntropyResult result = ops::linear_cross_entropy(
      gathered(hidden), head, gathered(targets), weights ? gathered(*weights) : Tensor(),
      options_of(ignore_index, label_smoothing, z_loss, softcap));
  const Tensor losses = scattered(
      result.scores.select(1, TokenScore::kLoss).clone(at::MemoryFormat::Contiguous), targets);
  return {losses, needed[0] ? scattered(result.grad, hidden) : placeholder(hidden),
          or_placeholder(head.weight.grad, losses), or_placeholder(head.bias.grad, losses)};
}

TensorTuple4 head_shapes(const Tensor& hidden, const Tensor& weight, const OptionalTensor& bias,
                         const Tensor& targets, const OptionalTensor& /*weights*/, NeedsGrad needed,
                         int64_t /*ignore_index*/, double /*label_smoothing*/, double /*z_loss*/,
                         double /*softcap*/, double /*logit_scale*/) {
  return {losses_shape(targets), shaped_like(hidden, needed[0]),
          shaped_like(weight, needed[1], at::kFloat),
          shaped_like(bias.value_or(weight), needed[2], at::kFloat)};
}

Tensor linear_cross_entropy(const Tensor& hidden, const Tensor& weight, const OptionalTensor& bias,
                            const Tensor& targets, int64_t ignore_index, double label_smoothing,
                            double z_loss, double softcap, double logit_scale,
                            std::string_view reduction) {
  const Tensor ids = targets_for(hidden, targets, reduction);
  TORCH_CHECK_VALUE(weight.dim() == 2 && weight.sym_size(1) == hidden.sym_size(-1) &&
                        weight.device() == hidden.device(),
                    "linear_cross_entropy: expected a weight [vocab_size, ", hidden.sym_size(-1),
                    "] on ", hidden.device(), ", but got ", weight.sym_sizes(), " on ",
                    weight.device());
  TORCH_CHECK_VALUE(!bias || (bias->dim() == 1 && bias->sym_size(0) == weight.sym_size(0) &&
                              bias->device() == hidden.device()),
                    "linear_cross_entropy: expected a bias [", weight.sym_size(0), "] on ",
                    hidden.device(), ", but got ", bias->sym_sizes(), " on ", bias->device());
  const AutocastOff no_autocast(hidden);
  const Tensors in{as_rows(hidden.to(no_autocast.dtype())), weight, or_undefined(bias), ids};
  const NeedsGrad needed{needs_grad(in[0]), needs_grad(in[1]), needs_grad(in[2])};
  const auto score = [=](const Tensors& x, const Tensor& weights) {
    return call("burnish::_linear_cross_entropy",
                {x[0], x[1], x[2], x[3], weights, weights.defined() ? needed : NeedsGrad{},
                 ignore_index, label_smoothing, z_loss, softcap, logit_scale});
  };

  if (reduction == "none" || needed == NeedsGrad{}) {
    // The per-token weights are known only in the backward pass, which recomputes the logits.
    const auto backward = [score](const Tensors& saved, const Tensors& grads) {
      const Tensors results = score(saved, grads[0]);
      return Tensors(results.begin() + 1, results.end());
    };
    const Tensor losses = differentiable(in, {score(in, {})[0]}, in, backward)[0];
    if (reduction == "none") return losses.view_as(targets);
    return from_sum(losses.sum(), ids, ignore_index, reduction);
  }

  const Tensors results = score(in, losses_shape(ids).fill_(kGradScale));
  const Tensor sum = with_precomputed_gradients({in[0], in[1], in[2]}, results[0].sum(),
                                                {results[1], results[2], results[3]});
  return from_sum(sum, ids, ignore_index, reduction);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(burnish, library) {
  define(library,
         "cross_entropy(Tensor logits, Tensor targets, int ignore_index=-100, "
         "float label_smoothing=0.0, float z_loss=0.0, float softcap=0.0, "
         "str reduction='mean') -> Tensor",
         cross_entropy);
  define(library,
         "linear_cross_entropy(Tensor hidden, Tensor weight, Tensor? bias, Tensor targets, "
         "int ignore_index=-100, float label_smoothing=0.0, float z_loss=0.0, float softcap=0.0, "
         "float logit_scale=1.0, str reduction='mean') -> Tensor",
         linear_cross_entropy);

  define_private(library,
                 "_cross_entropy(Tensor logits, Tensor targets, Tensor? weights, int ignore_index, "
                 "float label_smoothing, float z_loss, float softcap) -> (Tensor, Tensor)",
                 score_kernel, score_shapes);
  define_private(
      library,
      "_linear_cross_entropy(Tensor hidden, Tensor weight, Tensor? bias, Tensor targets, "
      "Tensor? weights, bool[3] wanted, int ignore_index, float label_smoothing, "
      "float z_loss, float softcap, float logit_scale) -> "
      "(Tensor, Tensor, Tensor, Tensor)",
      head_kernel, head_shapes, /*syncs_device=*/true);
}

}  // namespace burnish::dropin
