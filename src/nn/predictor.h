#pragma once

#include "burnish/nn/branch.h"
#include "burnish/nn/linear.h"

namespace burnish::nn {

/// The way into a layer that predicts further ahead, and out of it.
class Predictor {
 public:
  Predictor(Parameters& parameters, const PredictorSpec& spec, int64_t width);

  /// `hidden` is what `before` gave on its way out.
  [[nodiscard]] Residual enter(const Residual& before, const Tensor& hidden, const Tensor& embedded,
                               const Pass& pass) const;
  [[nodiscard]] const Branch& exit() const { return exit_; }

 private:
  Norm embedding_norm_;
  Norm hidden_norm_;
  Linear join_;
  std::optional<Linear> each_stream_;
  Branch exit_;
};

}  // namespace burnish::nn
