#pragma once

#include <optional>
#include <vector>

#include "burnish/nn/branch.h"
#include "burnish/nn/feed_forward.h"
#include "burnish/nn/mixer.h"

namespace burnish::nn {

/// What a layer's forward pass leaves for the backward pass.
enum class Saving : uint8_t {
  kAll,
  kAllButMlp,  // whose wide activations are made again, a tile of tokens at a time
  kReplay,     // likewise, and the layer's result is not needed: it ran once before
};

/// A transformer layer: tokens are mixed, and then each is fed forward.
class Layer {
 public:
  Layer(Parameters& parameters, const LayerSpec& spec, int64_t width, int64_t index);

  /// With `kept_rows`, the work after the mixing is done for those tokens alone.
  [[nodiscard]] Residual forward(const Residual& in, const Pass& pass, const Tensor& kept_rows,
                                 Saving saving) const;
  /// Keeps only its input, and runs again for the gradient.
  [[nodiscard]] Residual forward_recomputed(const Residual& in,
                                            std::shared_ptr<const Pass> pass) const;

  [[nodiscard]] std::vector<Adaptable*> adaptables();
  [[nodiscard]] const std::optional<Experts>& experts() const { return feed_.experts(); }

 private:
  [[nodiscard]] Tensor feed(const Tensor& x, const Pass& pass, Saving saving) const;

  int64_t index_;
  double residual_dropout_;
  bool parallel_;
  Branch mixer_branch_;
  std::unique_ptr<Mixer> mixer_;
  Linear mixer_out_;
  Branch feed_branch_;
  FeedForward feed_;
};

}  // namespace burnish::nn
