#pragma once

#include "burnish/nn/moe/experts.h"

namespace burnish::nn {

/// The part of a layer that takes each token by itself: an MLP, experts, or both.
class FeedForward {
 public:
  FeedForward(Parameters& parameters, const LayerSpec& spec, int64_t width, int64_t layer);

  /// Unless `value_wanted`, the result serves only to send a gradient back.
  [[nodiscard]] Tensor forward(const Tensor& x, const ForwardContext& ctx, bool value_wanted) const;

  [[nodiscard]] std::vector<Adaptable*> adaptables();
  [[nodiscard]] const std::optional<Experts>& experts() const { return experts_; }

 private:
  [[nodiscard]] Tensor mlp(const Tensor& x, const ForwardContext& ctx, bool value_wanted) const;

  MlpSpec spec_;
  std::optional<Linear> up_proj_;
  std::optional<Linear> down_proj_;
  std::optional<Linear> shared_expert_gate_;
  std::optional<Experts> experts_;
  std::optional<Experts> image_experts_;
};

}  // namespace burnish::nn
