#pragma once

#include <optional>
#include <vector>

#include "burnish/nn/attention/mixer.h"
#include "burnish/nn/layers/feed_forward.h"
#include "burnish/nn/layers/residual.h"

namespace burnish::nn {

/// What a layer's forward pass leaves for the backward pass.
enum class RecomputePolicy : uint8_t {
  kNone,
  kMlp,     // whose wide activations are made again, a tile of tokens at a time
  kReplay,  // likewise, and the layer's result is not needed: it ran once before
};

/// A transformer layer: tokens are mixed, and then each is fed forward.
class TransformerLayer {
 public:
  TransformerLayer(Parameters& parameters, const LayerSpec& spec, int64_t width, int64_t index);

  /// With `kept_rows`, the work after the mixing is done for those tokens alone.
  [[nodiscard]] Residual forward(const Residual& in, const ForwardContext& ctx,
                                 const Tensor& kept_rows, RecomputePolicy saving) const;
  /// Keeps only its input, and runs again for the gradient.
  [[nodiscard]] Residual forward_checkpointed(const Residual& in,
                                              std::shared_ptr<const ForwardContext> ctx) const;

  [[nodiscard]] std::vector<Adaptable*> adaptables();
  [[nodiscard]] const std::optional<Experts>& experts() const { return feed_forward_.experts(); }

 private:
  [[nodiscard]] Tensor run_feed_forward(const Tensor& x, const ForwardContext& ctx,
                                        RecomputePolicy saving) const;

  int64_t index_;
  double residual_dropout_;
  bool parallel_residual_;
  ResidualBranch mixer_branch_;
  std::unique_ptr<Mixer> mixer_;
  Linear o_proj_;
  ResidualBranch feed_forward_branch_;
  FeedForward feed_forward_;
};

}  // namespace burnish::nn
