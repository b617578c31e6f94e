// The losses of DPO, KTO, GRPO and distillation.

#include <ATen/ops/repeat_interleave.h>

#include "burnish/core/error.h"
#include "burnish/dropin/support.h"
#include "burnish/ops/loss/divergence.h"
#include "burnish/ops/loss/policy_loss.h"
#include "burnish/ops/loss/preference_loss.h"
#include "burnish/ops/runtime/operands.h"

namespace burnish::dropin {
namespace {

template <class Options>
Options read_all(std::string_view text) {
  try {
    const Fields fields = Fields::parse(text, "The loss's options");
    Options options = Options::read(fields);
    fields.reject_unknown();
    return options;
  } catch (const InputError& error) {
    throw_invalid_argument("{}", error.what());  // torch raises this as a ValueError
  }
}

/// `others` have one value per token, and `per_completion` one per completion.
ops::Completions completions_for(const Tensor& log_probs, const Tensor& lengths,
                                 const Tensors& others, const Tensor& per_completion = {}) {
  ops::expect_shape("the loss's log_probs", log_probs, {-1});
  ops::expect_shape("the loss's lengths", lengths, {-1});
  ops::expect_shape("the loss's value for each completion", per_completion, lengths.sizes());
  for (const Tensor& other : others)
    ops::expect_shape("the loss's other log_probs", other, log_probs.sizes());
  const Tensor counts = lengths.to(at::kLong);
  return {counts, at::repeat_interleave_symint(counts, std::optional(log_probs.sym_size(0)))};
}

Tensor detached_fp32(const OptionalTensor& log_probs) {
  return log_probs ? log_probs->detach().to(at::kFloat) : Tensor();
}

Tensor dpo_loss(const Tensor& log_probs, const OptionalTensor& reference, const Tensor& lengths,
                std::string_view options) {
  const ops::Completions completions =
      completions_for(log_probs, lengths, {or_undefined(reference)});
  expect(lengths.numel() % 2 == 0,
         "dpo_loss: expected chosen and rejected pairs, but got {} completions", lengths.numel());
  return ops::dpo_loss(log_probs.to(at::kFloat), detached_fp32(reference), completions,
                       read_all<ops::DpoOptions>(options))
      .loss;
}

Tensor kto_loss(const Tensor& log_probs, const Tensor& reference, const Tensor& lengths,
                const Tensor& desirable, const Tensor& kl, std::string_view options) {
  return ops::kto_loss(log_probs.to(at::kFloat), detached_fp32(reference),
                       completions_for(log_probs, lengths, {reference}, desirable), desirable, kl,
                       read_all<ops::KtoOptions>(options))
      .loss;
}

Tensor grpo_loss(const Tensor& log_probs, const OptionalTensor& old,
                 const OptionalTensor& reference, const Tensor& lengths, const Tensor& advantages,
                 std::string_view options) {
  const ops::PolicyInputs in{.log_probs = log_probs.to(at::kFloat),
                             .old_log_probs = detached_fp32(old),
                             .ref_log_probs = detached_fp32(reference),
                             .advantages = detached_fp32(advantages)};
  return ops::policy_loss(
             in,
             completions_for(log_probs, lengths, {in.old_log_probs, in.ref_log_probs}, advantages),
             read_all<ops::PolicyOptions>(options))
      .loss;
}

using TensorTuple3 = std::tuple<Tensor, Tensor, Tensor>;

TensorTuple3 jsd_kernel(const Tensor& hidden, const Tensor& weight, const Tensor& teacher_hidden,
                        const Tensor& teacher_weight, double beta, bool for_hidden,
                        bool for_weight) {
  const auto fp32 = hidden.options().dtype(at::kFloat);
  const ops::Weight head{cast(weight, hidden.scalar_type()),
                         for_weight ? ops::zeros(weight.sizes(), fp32) : Tensor()};
  const ops::DivergenceResult result = ops::linear_divergence(
      {hidden, head}, {teacher_hidden, {cast(teacher_weight, teacher_hidden.scalar_type())}}, beta,
      for_hidden || for_weight ? kGradScale : 0);
  return {result.losses.sum(), for_hidden ? result.grad : placeholder(hidden),
          or_placeholder(head.grad, result.losses)};
}

TensorTuple3 jsd_shapes(const Tensor& hidden, const Tensor& weight,
                        const Tensor& /*teacher_hidden*/, const Tensor& /*teacher_weight*/,
                        double /*beta*/, bool for_hidden, bool for_weight) {
  return {hidden.new_empty({}, hidden.options().dtype(at::kFloat)), shaped_like(hidden, for_hidden),
          shaped_like(weight, for_weight, at::kFloat)};
}

Tensor linear_jsd(const Tensor& hidden, const Tensor& weight, const Tensor& teacher_hidden,
                  const Tensor& teacher_weight, double beta) {
  TORCH_CHECK_VALUE(hidden.dim() > 0 && teacher_hidden.dim() > 0 && weight.dim() == 2 &&
                        teacher_weight.dim() == 2,
                    "linear_jsd: expected hidden states [..., hidden_size] and weights "
                    "[vocab_size, hidden_size]");
  const at::ScalarType teacher_dtype = AutocastOff(teacher_hidden).dtype();
  const AutocastOff no_autocast(hidden);
  const Tensors in{as_rows(hidden.to(no_autocast.dtype())), weight};
  const Tensors results =
      call("burnish::_linear_jsd", {in[0], in[1], as_rows(teacher_hidden.to(teacher_dtype)),
                                    teacher_weight, beta, needs_grad(in[0]), needs_grad(in[1])});
  return with_precomputed_gradients(in, results[0], {results[1], results[2]});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(burnish, library) {
  define(library,
         "dpo_loss(Tensor log_probs, Tensor? reference_log_probs, Tensor lengths, str "
         "options_json) -> Tensor",
         dpo_loss);
  define(library,
         "kto_loss(Tensor log_probs, Tensor reference_log_probs, Tensor lengths, Tensor desirable, "
         "Tensor kl, str options_json) -> Tensor",
         kto_loss);
  define(library,
         "grpo_loss(Tensor log_probs, Tensor? old_log_probs, Tensor? reference_log_probs, "
         "Tensor lengths, Tensor advantages, str options_json) -> Tensor",
         grpo_loss);
  define(library,
         "linear_jsd(Tensor hidden, Tensor weight, Tensor teacher_hidden, Tensor teacher_weight, "
         "float beta) -> Tensor",
         linear_jsd);
  define_private(
      library,
      "_linear_jsd(Tensor hidden, Tensor weight, Tensor teacher_hidden, Tensor teacher_weight, "
      "float beta, bool for_hidden, bool for_weight) -> (Tensor, Tensor, Tensor)",
      jsd_kernel, jsd_shapes);
}

}  // namespace burnish::dropin
