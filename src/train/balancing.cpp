#include "burnish/train/balancing.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "burnish/core/error.h"
#include "burnish/ops/device.h"

namespace burnish::train {
namespace {

/// The auxiliary loss, the greatest and the least load of any layer's expert, and each expert's
/// mean load over the layers. An even load is 1.
Tensor figures_of(const nn::ExpertLoad& load, const nn::DecoderSpec& model) {
  Tensors layers;
  for (int64_t index = 0; index < std::ssize(model.layers); ++index) {
    if (model.layers[index].experts && (index < model.trunk() || layers.empty()))
      layers.push_back(load.counts()[index]);
  }
  const Tensor counts = at::stack(layers);
  const Tensor loads = counts / counts.mean(1, true).clamp_min(1e-30);
  return at::cat({at::stack({load.loss(), loads.max(), loads.min()}), loads.mean(0)});
}

}  // namespace

Balancing::Balancing(const nn::Decoder& model, const BalanceOptions& options)
    : model_(model),
      loss_weight_(options.loss_weight.value_or(model.spec().balance_weight)),
      is_inherited_(!options.loss_weight),
      bias_rate_(options.bias_rate) {
  const nn::ExpertsSpec* experts = model.spec().experts();
  require(experts != nullptr || options.loss_weight.value_or(0) == 0,
          "router_aux_loss_coef is set, but the model has no experts. Leave it out.");
  if (bias_rate_ == 0) return;
  require(model.spec().has_router_bias(),
          "router_bias_update_rate is set, but the model has no routers with a balancing bias. "
          "Leave it out.");
  require(!model.parameters().frozen,
          "router_bias_update_rate would change the frozen language model. Leave it out.");
  require(!model.parameters().has_adapters(),
          "router_bias_update_rate would change the base model, which an adapter does not save. "
          "Leave it out, or train in full.");
}

objectives::Pending Balancing::accumulate(objectives::Objective& objective,
                                          const objectives::Update& update,
                                          objectives::Execution execution) {
  if (model_.spec().experts() == nullptr) return objective.accumulate(update, execution);
  execution.load =
      &load_.emplace(model_.spec(), model_.device(), loss_weight_ * execution.loss_scale);
  objectives::Pending passes = objective.accumulate(update, execution);
  passes.outcome = [outcome = std::move(passes.outcome),
                    figures = ops::Download(figures_of(*load_, model_.spec())),
                    weight = loss_weight_] {
    objectives::Outcome found = outcome();
    const Tensor host = figures.get();
    const float* values = host.const_data_ptr<float>();
    objectives::Metrics& metrics = found.metrics;
    if (weight != 0) {
      metrics.front().second += weight * values[0];
      metrics.emplace_back("aux_loss", values[0]);
    }
    metrics.emplace_back("expert_load_max", values[1]);
    metrics.emplace_back("expert_load_min", values[2]);
    for (int64_t expert = 0; expert + 3 < host.numel(); ++expert)
      metrics.emplace_back(formatted("expert_load/{}", expert), values[expert + 3]);
    return found;
  };
  return passes;
}

void Balancing::after_update(const Tensor& grad_norm) const {
  if (bias_rate_ != 0) model_.rebalance(*load_, grad_norm.isfinite().to(at::kFloat) * bias_rate_);
}

void Balancing::announce(const objectives::Notify& notify) const {
  constexpr double kHeavy = 0.05;
  if (!is_inherited_ || loss_weight_ < kHeavy || model_.spec().experts() == nullptr) return;
  notify(
      formatted("The model's config gives the experts' balancing loss a weight of {}, which may "
                "outweigh the task. Set router_aux_loss_coef to change it.",
                loss_weight_));
}

void Balancing::identify(objectives::RunIdentity& identity) const {
  if (model_.spec().experts() == nullptr) return;
  identity.flexible["router_aux_loss_coef"] = formatted("{}", loss_weight_);
  identity.flexible["router_bias_update_rate"] = formatted("{}", bias_rate_);
}

}  // namespace burnish::train
