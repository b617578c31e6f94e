#pragma once

#include <optional>

#include "burnish/objectives/objective.h"

namespace burnish::train {

struct BalanceOptions {
  std::optional<double> loss_weight;  // if unset, the model's own
  double bias_rate = 0;
};

/// Keeps a model's experts evenly loaded, whatever the objective. For a dense model it does
/// nothing.
class Balancing {
 public:
  /// Refuses options that the model has no use for.
  Balancing(const nn::Decoder& model, const BalanceOptions& options);

  /// The objective's passes, with the auxiliary loss and the load's figures added.
  [[nodiscard]] objectives::Pending accumulate(objectives::Objective& objective,
                                               const objectives::Update& update,
                                               objectives::Execution execution);
  /// Comes once that update is applied. If its gradient's norm is not finite, nothing changes.
  void after_update(const Tensor& grad_norm) const;
  /// Says so if a loss that the run did not ask for is heavy enough to steer it.
  void announce(const objectives::Notify& notify) const;
  void identify(objectives::RunIdentity& identity) const;

 private:
  const nn::Decoder& model_;
  double loss_weight_;
  bool is_inherited_;
  double bias_rate_;
  std::optional<nn::ExpertLoad> load_;
};

}  // namespace burnish::train
