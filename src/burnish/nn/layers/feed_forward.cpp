#include "burnish/nn/layers/feed_forward.h"

namespace burnish::nn {

FeedForward::FeedForward(Parameters& parameters, const LayerSpec& spec, int64_t hidden_size,
                         int64_t layer)
    : spec_(spec.mlp) {
  if (spec_.intermediate_size > 0) {
    up_proj_.emplace(parameters, spec_.up_proj, hidden_size,
                     std::vector<int64_t>(spec_.gated ? 2 : 1, spec_.intermediate_size),
                     Sharding::kColumnParallel);
    down_proj_.emplace(parameters, spec_.down_proj, spec_.intermediate_size,
                       std::vector{hidden_size}, Sharding::kRowParallel);
  }
  if (!spec_.shared_expert_gate.empty()) {
    shared_expert_gate_.emplace(
        parameters, LinearSpec{.names = {spec_.shared_expert_gate}, .skip_quantization = true},
        hidden_size, std::vector<int64_t>{1});
  }
  if (!spec.experts) return;
  experts_.emplace(parameters, *spec.experts, hidden_size, layer);
  if (spec.image_experts)
    image_experts_.emplace(parameters, *spec.image_experts, hidden_size, layer, &*experts_);
}

double FeedForward::saved_bytes(const LayerSpec& spec, int64_t hidden_size, double element_bytes,
                                const comm::ParallelDims& dims, bool trains) {
  const MlpSpec& mlp = spec.mlp;
  const int tensors =
      (mlp.gated ? 2 : 1) + (trains ? 1 : 0) + (mlp.shared_expert_gate.empty() ? 0 : 1);
  return element_bytes * mlp.intermediate_size / dims.tp * tensors +
         (spec.experts ? Experts::saved_bytes(*spec.experts, hidden_size, element_bytes, dims) : 0);
}

Tensor FeedForward::mlp(const Tensor& x, const ForwardContext& ctx, bool needs_output) const {
  if (!up_proj_) return {};
  const Tensor gate_up = up_proj_->forward(x, ctx);
  Tensor activated = spec_.gate ? ops::clamped_swiglu(gate_up, *spec_.gate)
                                : ops::activation(gate_up, spec_.activation, spec_.gated);
  if (shared_expert_gate_) {
    ForwardContext no_fp8 = ctx;
    no_fp8.fp8 = {};
    activated = activated * shared_expert_gate_->forward(x, no_fp8).sigmoid();
  }
  return down_proj_->forward(activated, ctx, needs_output);
}

Tensor FeedForward::forward(const Tensor& x, const ForwardContext& ctx, bool needs_output) const {
  if (!experts_) return mlp(x, ctx, needs_output);
  const auto text_experts = [&] {
    return experts_->forward(x, ctx, [&] { return mlp(x, ctx, needs_output); }, needs_output);
  };
  return image_experts_ && ctx.image_mask.defined()
             ? image_experts_->forward(x, ctx, text_experts, needs_output)
             : text_experts();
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
