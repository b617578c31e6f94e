#pragma once

#include <optional>

#include "burnish/objectives/objective.h"

namespace burnish::train {

struct MoeBalanceOptions {
  std::optional<double> aux_loss_coef;  // if unset, the model config's
  double bias_update_rate = 0;
};

/// MoE load balancing for any objective: the auxiliary loss, and the auxiliary-loss-free update of
/// the routers' biases (Wang et al., 2024). For a dense model it does nothing.
class MoeBalancer {
 public:
  /// Rejects options that do not apply to the model.
  MoeBalancer(const nn::Backbone& model, const MoeBalanceOptions& options);

  /// Runs the objective, and adds the auxiliary loss and the expert load metrics. Unless
  /// `starts_step`, the load adds to that of the step's earlier calls for the bias update.
  [[nodiscard]] objectives::PendingResult forward_backward(objectives::Objective& objective,
                                                           const objectives::StepInput& input,
                                                           objectives::ExecutionOptions execution,
                                                           bool starts_step);
  /// Updates the routers' biases after an optimizer step, unless `grad_norm` is not finite.
  void after_step(const Tensor& grad_norm) const;
  /// Warns if the coefficient comes from the model's config, and is large enough to dominate.
  void warn_if_inherited(const objectives::Notify& notify) const;
  void add_to_signature(objectives::RunSignature& signature) const;

 private:
  const nn::Backbone& model_;
  double aux_loss_coef_;
  bool is_inherited_;
  double bias_update_rate_;
  std::optional<nn::ExpertLoad> load_;
};

}  // namespace burnish::train
