#pragma once

#include <optional>

#include "burnish/objectives/objective.h"

namespace burnish::train {

struct MoeBalanceOptions {
  std::optional<double> aux_loss_coef;  // if unset, the model's own
  double bias_update_rate = 0;
};

/// Keeps a model's experts evenly loaded, whatever the objective. For a dense model it does
/// nothing.
class MoeBalancer {
 public:
  /// Refuses options that the model has no use for.
  MoeBalancer(const nn::Decoder& model, const MoeBalanceOptions& options);

  /// The objective's passes, with the auxiliary loss and the load's figures added.
  [[nodiscard]] objectives::PendingResult forward_backward(objectives::Objective& objective,
                                                           const objectives::StepInput& update,
                                                           objectives::ExecutionOptions execution);
  /// Comes once that update is applied. If its gradient's norm is not finite, nothing changes.
  void after_step(const Tensor& grad_norm) const;
  /// Says so if a loss that the run did not ask for is heavy enough to steer it.
  void warn_if_inherited(const objectives::Notify& notify) const;
  void add_to_signature(objectives::RunSignature& identity) const;

 private:
  const nn::Decoder& model_;
  double aux_loss_coef_;
  bool is_inherited_;
  double bias_update_rate_;
  std::optional<nn::ExpertLoad> load_;
};

}  // namespace burnish::train
