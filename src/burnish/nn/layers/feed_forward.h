#pragma once

#include "burnish/nn/moe/experts.h"

namespace burnish::nn {

/// The token-wise half of a layer: an MLP, MoE experts, or experts with a shared MLP.
class FeedForward {
 public:
  FeedForward(Parameters& parameters, const LayerSpec& spec, int64_t hidden_size, int64_t layer);

  /// Bytes per token that one rank saves for backward. Its GEMMs save their inputs only if it
  /// `trains`.
  static double saved_bytes(const LayerSpec& spec, int64_t hidden_size, double element_bytes,
                            const comm::ParallelDims& dims, bool trains);

  /// Without `needs_output` the last GEMM is skipped, and the result serves only for backward.
  [[nodiscard]] Tensor forward(const Tensor& x, const ForwardContext& ctx, bool needs_output) const;

  [[nodiscard]] std::vector<Adaptable*> adaptables();
  [[nodiscard]] const std::optional<Experts>& experts() const { return experts_; }

 private:
  [[nodiscard]] Tensor mlp(const Tensor& x, const ForwardContext& ctx, bool needs_output) const;

  MlpSpec spec_;
  std::optional<Linear> up_proj_;
  std::optional<Linear> down_proj_;
  std::optional<Linear> shared_expert_gate_;
  std::optional<Experts> experts_;
  std::optional<Experts> image_experts_;
};

}  // namespace burnish::nn
