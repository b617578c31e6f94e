#include "burnish/ops/loss/policy_loss.h"

#include <cmath>

#include "burnish/core/error.h"

namespace burnish::ops {
namespace {

using enum PolicyOptions::Type;

Tensor select_by_sign(const Tensor& positive, const PolicyOptions::BySign& setting) {
  return positive.to(at::kFloat) * (setting.positive - setting.negative) + setting.negative;
}

/// w^k exp(lambda (1 - w)), where w is a completion's sequence-level importance ratio.
Tensor vespo_factor(const Tensor& log_ratio, const Tensor& advantages,
                    const Completions& completions, const PolicyOptions& options) {
  const Tensor log_w = completions.sum(log_ratio.detach().clamp(-20, 20)).clamp(std::log(1e-8), 20);
  const Tensor positive = advantages.ge(0);
  const Tensor lambda = select_by_sign(positive, options.vespo_lambda).clamp_min(1e-4);
  return (select_by_sign(positive, options.vespo_k) * log_w - lambda * log_w.expm1()).exp();
}

/// A mask of the top `fraction` of tokens by entropy, using a linearly interpolated quantile.
Tensor top_entropy_mask(const Tensor& entropy, double fraction) {
  const Tensor ascending = std::get<0>(entropy.sort(0));
  const double position = (1 - fraction) * static_cast<double>(entropy.numel() - 1);
  const Tensor below = ascending[static_cast<int64_t>(position)];
  const Tensor above = ascending[static_cast<int64_t>(std::ceil(position))];
  return entropy.ge(below.lerp(above, position - std::floor(position)));
}

Tensor reduced(const Tensor& losses, const PolicyInputs& in, const Completions& completions,
               const PolicyOptions& options) {
  switch (options.type) {
    case kGrpo:
    case kSapo: return completions.mean(losses).mean();
    case kLuspo: return completions.sum(losses).mean();
    case kDrGrpo: return completions.sum(losses).mean() / options.max_completion_length;
    default: break;
  }
  if (in.token_count && options.type != kBnpo) return losses.sum() / *in.token_count;
  return losses.sum() / completions.lengths.sum().clamp_min(1);
}

PolicyOptions::BySign read_by_sign(const Fields& fields, const std::string& name,
                                   PolicyOptions::BySign fallback) {
  return {fields.positive(name + "_pos", fallback.positive),
          fields.positive(name + "_neg", fallback.negative)};
}

}  // namespace

PolicyOptions PolicyOptions::read(const Fields& fields) {
  PolicyOptions options;
  options.type = static_cast<Type>(fields.choice(
      "loss_type", {"dapo", "grpo", "bnpo", "dr_grpo", "luspo", "cispo", "sapo", "vespo"}));
  options.beta = fields.non_negative("beta", 0);
  options.epsilon_low = fields.non_negative("epsilon", options.epsilon_low);
  options.epsilon_high =
      fields.non_negative("epsilon_high", options.type == kCispo ? 5 : options.epsilon_low);
  if (fields.has("delta")) options.delta = fields.positive("delta");
  options.sapo_temperature = read_by_sign(fields, "sapo_temperature", options.sapo_temperature);
  options.vespo_k = read_by_sign(fields, "vespo_k", options.vespo_k);
  options.vespo_lambda = read_by_sign(fields, "vespo_lambda", options.vespo_lambda);
  options.sequence_level_ratios =
      fields.choice("importance_sampling_level", {"token", "sequence"}) == 1;
  fields.update("use_bias_correction_kl", options.use_bias_correction_kl);
  fields.update("off_policy_mask_threshold", options.off_policy_threshold);
  options.top_entropy_quantile = fields.fraction("top_entropy_quantile", 1);
  options.max_completion_length =
      fields.size("max_completion_length", options.max_completion_length);
  return options;
}

PolicyTerms policy_loss(const PolicyInputs& in, const Completions& completions,
                        const PolicyOptions& options) {
  expect(in.ref_log_probs.defined() || options.beta == 0,
         "grpo_loss: a non-zero beta needs reference log-probabilities");
  expect(in.entropy.defined() || options.top_entropy_quantile == 1,
         "grpo_loss: top_entropy_quantile needs per-token entropies, which were not given. Leave "
         "it out");
  const Tensor log_ratio =
      in.log_probs - (in.old_log_probs.defined() ? in.old_log_probs : in.log_probs).detach();
  PolicyTerms terms{
      .ratio = (options.sequence_level_ratios ? completions.mean(log_ratio) : log_ratio).exp()};
  if (options.delta && options.clips()) terms.ratio = terms.ratio.clamp_max(*options.delta);
  const Tensor ratio =
      options.sequence_level_ratios ? completions.broadcast(terms.ratio) : terms.ratio;
  const Tensor advantage = completions.broadcast(in.advantages);

  Tensor objective;
  if (options.clips()) {
    const Tensor uncapped =
        (options.sequence_level_ratios ? completions.broadcast(completions.mean(log_ratio))
                                       : log_ratio)
            .exp();
    const Tensor clipped = uncapped.clamp(1 - options.epsilon_low, 1 + options.epsilon_high);
    objective = (ratio * advantage).minimum(clipped * advantage);
  } else if (options.type == kCispo) {
    objective = ratio.detach().clamp_max(options.epsilon_high) * advantage * in.log_probs;
  } else if (options.type == kSapo) {
    const Tensor temperature = select_by_sign(advantage.gt(0), options.sapo_temperature);
    objective = (temperature * (ratio - 1)).sigmoid() * 4 / temperature * advantage;
  } else {
    terms.phi = vespo_factor(log_ratio, in.advantages, completions, options);
    objective = completions.broadcast(terms.phi) * advantage * in.log_probs;
  }
  if (options.off_policy_threshold) {
    const Tensor within_kl_threshold =
        completions.mean(-log_ratio.detach()).le(*options.off_policy_threshold);
    objective =
        objective * completions.broadcast(in.advantages.ge(0).logical_or(within_kl_threshold));
  }
  if (options.top_entropy_quantile < 1 && in.entropy.numel() > 0) {
    objective = objective * top_entropy_mask(in.entropy, options.top_entropy_quantile);
  }
  if (options.beta != 0) {
    const Tensor gap = in.ref_log_probs - in.log_probs;
    terms.kl = gap.expm1() - gap;
    if (options.use_bias_correction_kl) terms.kl = terms.kl * log_ratio.exp();
    objective = objective - terms.kl * options.beta;
  }
  terms.loss = reduced(-objective, in, completions, options);
  return terms;
}

}  // namespace burnish::ops
