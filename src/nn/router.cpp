#include "burnish/nn/router.h"

#include <ATen/ops/softplus.h>

#include <cmath>

namespace burnish::nn {
namespace {

Tensor best(const Tensor& scores, int64_t count) {
  return std::get<1>(scores.topk(count, -1, true, false));
}

Tensor scores_of(const Tensor& logits, RouterSpec::Score kind) {
  // Below this, the root's slope would be infinite.
  constexpr double kLeast = 1e-30;
  if (kind == RouterSpec::kRootOfSoftplus) return at::softplus(logits).clamp_min(kLeast).sqrt();
  return kind == RouterSpec::kSigmoid ? logits.sigmoid() : logits.softmax(1);
}

LinearSpec in_floats(LinearSpec spec) {
  spec.stays_in_floats = true;
  return spec;
}

}  // namespace

Router::Router(Parameters& parameters, const RouterSpec& spec, int64_t width, int64_t experts,
               int64_t layer, const Router* first)
    : spec_(spec), layer_(layer), linear_(parameters, in_floats(spec.linear), width, {experts}) {
  linear_.adapt_as_weight_of(spec.module);
  if (first != nullptr) {
    bias_ = first->bias_;
    first_bias_ = experts;
  } else if (!spec.bias.empty()) {
    const Traits traits{.file_shape = spec.bias_shape, .is_fixed = true, .saved_as = at::kFloat};
    const int64_t size =
        spec.bias_shape.empty() ? experts : c10::multiply_integers(spec.bias_shape);
    bias_ = parameters.vectors.add({{spec.bias, size, {}, traits}});
  }
  if (spec.table.empty()) return;
  const Traits traits{.start = Traits::kInTurn,
                      .file_shape = {spec.table_rows, spec.top_k},
                      .is_fixed = true,
                      .saved_as = at::kLong,
                      .choices = experts};
  table_ = parameters.vectors.add({{spec.table, spec.table_rows * spec.top_k, {}, traits}});
}

Tensor Router::choose(const Tensor& scores) const {
  const Tensor swayed =
      bias_ != nullptr ? scores + bias_->value.narrow(0, first_bias_, scores.size(1)) : scores;
  if (spec_.top_groups == spec_.groups) return best(swayed, spec_.top_k);
  const Tensor grouped = swayed.unflatten(1, {spec_.groups, -1});
  const Tensor merits = std::get<0>(grouped.topk(2, -1)).sum(2);
  const Tensor bars =
      merits.new_full(merits.sizes(), -INFINITY).scatter_(1, best(merits, spec_.top_groups), 0);
  return best((grouped + bars.unsqueeze(2)).flatten(1), spec_.top_k);
}

Routing Router::route(const Tensor& x, const Pass& pass) const {
  const Tensor logits = linear_.forward_in_fp32(x, pass);
  const Tensor scores = scores_of(logits, spec_.score);
  // Scores that have saturated would tie where their logits do not.
  const bool by_logits = bias_ == nullptr && spec_.top_groups == spec_.groups;
  const Tensor chosen =
      table_ != nullptr
          ? table_->value.view({-1, spec_.top_k}).index_select(0, pass.tokens).to(at::kLong)
          : choose((by_logits ? logits : scores).detach());
  Tensor weights = scores.gather(1, chosen);
  if (spec_.normalises) weights = weights / weights.sum(1, true).clamp_min(spec_.least_sum);
  if (spec_.scale != 1) weights = weights * spec_.scale;
  // All tensor ranks route the same tokens.
  if (pass.load == nullptr || pass.tensor.rank() > 0) return {chosen, weights};
  return {chosen, pass.load->note(layer_, table_ != nullptr ? Tensor() : logits, chosen, weights,
                                  pass.repeats, by_logits)};
}

void Router::rebalance(const Tensor& counts, const Tensor& step) const {
  if (bias_ == nullptr || !bias_->value.defined()) return;
  bias_->value.addcmul_((counts.sum() - counts * counts.numel()).sign_(), step);
}

}  // namespace burnish::nn
