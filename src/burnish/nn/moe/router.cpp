#include "burnish/nn/moe/router.h"

#include <ATen/ops/softplus.h>

#include <cmath>

namespace burnish::nn {
namespace {

Tensor top_k_indices(const Tensor& scores, int64_t count) {
  return std::get<1>(scores.topk(count, -1, true, false));
}

Tensor scores_of(const Tensor& logits, RouterSpec::ScoringFunc kind) {
  // The square root's gradient is infinite at zero.
  constexpr double kMin = 1e-30;
  if (kind == RouterSpec::kSqrtSoftplus) return at::softplus(logits).clamp_min(kMin).sqrt();
  return kind == RouterSpec::kSigmoid ? logits.sigmoid() : logits.softmax(1);
}

LinearSpec unquantized(LinearSpec spec) {
  spec.skip_quantization = true;
  return spec;
}

}  // namespace

Router::Router(Parameters& parameters, const RouterSpec& spec, int64_t hidden_size, int64_t experts,
               int64_t layer, const Router* first)
    : spec_(spec),
      layer_(layer),
      linear_(parameters, unquantized(spec.linear), hidden_size, {experts}) {
  linear_.adapt_as_weight_of(spec.module);
  if (first != nullptr) {
    bias_ = first->bias_;
    bias_offset_ = experts;
  } else if (!spec.correction_bias.empty()) {
    const ParamTraits traits{
        .file_shape = spec.correction_bias_shape, .is_frozen = true, .save_dtype = at::kFloat};
    const int64_t size = spec.correction_bias_shape.empty()
                             ? experts
                             : c10::multiply_integers(spec.correction_bias_shape);
    bias_ = parameters.vectors.add({{spec.correction_bias, size, {}, traits}});
  }
  if (spec.hash_table.empty()) return;
  const ParamTraits traits{.init = ParamTraits::kRoundRobin,
                           .file_shape = {spec.hash_table_rows, spec.top_k},
                           .is_frozen = true,
                           .save_dtype = at::kLong,
                           .choices = experts};
  hash_table_ =
      parameters.vectors.add({{spec.hash_table, spec.hash_table_rows * spec.top_k, {}, traits}});
}

Tensor Router::select_experts(const Tensor& scores) const {
  const Tensor biased =
      bias_ != nullptr ? scores + bias_->value.narrow(0, bias_offset_, scores.size(1)) : scores;
  if (spec_.topk_group == spec_.n_group) return top_k_indices(biased, spec_.top_k);
  const Tensor grouped = biased.unflatten(1, {spec_.n_group, -1});
  const Tensor group_scores = std::get<0>(grouped.topk(2, -1)).sum(2);
  const Tensor group_mask = group_scores.new_full(group_scores.sizes(), -INFINITY)
                                .scatter_(1, top_k_indices(group_scores, spec_.topk_group), 0);
  return top_k_indices((grouped + group_mask.unsqueeze(2)).flatten(1), spec_.top_k);
}

Routing Router::route(const Tensor& x, const ForwardContext& ctx) const {
  const Tensor logits = linear_.forward_in_fp32(x, ctx);
  const Tensor scores = scores_of(logits, spec_.scoring_func);
  // Saturated scores would tie where their logits do not.
  const bool by_logits = bias_ == nullptr && spec_.topk_group == spec_.n_group;
  const Tensor expert_ids =
      hash_table_ != nullptr
          ? hash_table_->value.view({-1, spec_.top_k}).index_select(0, ctx.input_ids).to(at::kLong)
          : select_experts((by_logits ? logits : scores).detach());
  Tensor weights = scores.gather(1, expert_ids);
  if (spec_.norm_topk_prob) weights = weights / weights.sum(1, true).clamp_min(spec_.norm_eps);
  if (spec_.routed_scaling_factor != 1) weights = weights * spec_.routed_scaling_factor;
  // All tensor ranks route the same tokens.
  if (ctx.expert_load == nullptr || ctx.tensor_group.rank() > 0) return {expert_ids, weights};
  return {expert_ids, ctx.expert_load->record(layer_, hash_table_ != nullptr ? Tensor() : logits,
                                              expert_ids, weights, ctx.multiplicity, by_logits)};
}

void Router::update_bias(const Tensor& counts, const Tensor& step) const {
  if (bias_ == nullptr || !bias_->value.defined()) return;
  bias_->value.addcmul_((counts.sum() - counts * counts.numel()).sign_(), step);
}

}  // namespace burnish::nn
