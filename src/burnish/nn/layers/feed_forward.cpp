#include "burnish/nn/layers/feed_forward.h"

namespace burnish::nn {

FeedForward::FeedForward(Parameters& parameters, const LayerSpec& spec, int64_t width,
                         int64_t layer)
    : spec_(spec.mlp) {
  if (spec_.intermediate_size > 0) {
    up_proj_.emplace(parameters, spec_.up_proj, width,
                     std::vector<int64_t>(spec_.gated ? 2 : 1, spec_.intermediate_size),
                     Sharding::kColumnParallel);
    down_proj_.emplace(parameters, spec_.down_proj, spec_.intermediate_size, std::vector{width},
                       Sharding::kRowParallel);
  }
  if (!spec_.shared_expert_gate.empty()) {
    shared_expert_gate_.emplace(
        parameters, LinearSpec{.names = {spec_.shared_expert_gate}, .skip_quantization = true},
        width, std::vector<int64_t>{1});
  }
  if (!spec.experts) return;
  experts_.emplace(parameters, *spec.experts, width, layer);
  if (spec.image_experts)
    image_experts_.emplace(parameters, *spec.image_experts, width, layer, &*experts_);
}

Tensor FeedForward::mlp(const Tensor& x, const ForwardContext& ctx, bool value_wanted) const {
  if (!up_proj_) return {};
  const Tensor wide = up_proj_->forward(x, ctx);
  Tensor inner = spec_.gate ? ops::clamped_swiglu(wide, *spec_.gate)
                            : ops::activation(wide, spec_.activation, spec_.gated);
  if (shared_expert_gate_) {
    ForwardContext exact = ctx;
    exact.fp8 = {};
    inner = inner * shared_expert_gate_->forward(x, exact).sigmoid();
  }
  return down_proj_->forward(inner, ctx, value_wanted);
}

Tensor FeedForward::forward(const Tensor& x, const ForwardContext& ctx, bool value_wanted) const {
  if (!experts_) return mlp(x, ctx, value_wanted);
  const auto usual = [&] {
    return experts_->forward(x, ctx, [&] { return mlp(x, ctx, value_wanted); }, value_wanted);
  };
  return image_experts_ && ctx.image_mask.defined()
             ? image_experts_->forward(x, ctx, usual, value_wanted)
             : usual();
}

std::vector<Adaptable*> FeedForward::adaptables() {
  std::vector<Adaptable*> all;
  for (std::optional<Linear>* linear : {&up_proj_, &down_proj_, &shared_expert_gate_}) {
    if (*linear) all.push_back(&**linear);
  }
  for (std::optional<Experts>* experts : {&experts_, &image_experts_}) {
    if (*experts) all.insert(all.end(), {&(*experts)->router().linear(), &**experts});
  }
  return all;
}

}  // namespace burnish::nn
