#pragma once

#include "burnish/nn/layers/linear.h"
#include "burnish/nn/layers/residual.h"

namespace burnish::nn {

/// The way into a layer that predicts further ahead, and out of it.
class MtpLayer {
 public:
  MtpLayer(Parameters& parameters, const MtpSpec& spec, int64_t width);

  /// `hidden` is what `before` gave on its way out.
  [[nodiscard]] Residual project_input(const Residual& before, const Tensor& hidden,
                                       const Tensor& embedded, const ForwardContext& ctx) const;
  [[nodiscard]] const ResidualBranch& final_norm() const { return final_norm_; }

 private:
  Norm embedding_norm_;
  Norm hidden_norm_;
  Linear eh_proj_;
  std::optional<Linear> h_proj_;
  ResidualBranch final_norm_;
};

}  // namespace burnish::nn
