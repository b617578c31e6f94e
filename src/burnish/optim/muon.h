#pragma once

#include "burnish/ops/runtime/tensor.h"

namespace burnish::optim {

/// As torch.optim.Muon's options, except that the update's RMS matches AdamW's by default, so that
/// one learning rate suits both the Muon and the AdamW parameters.
struct MuonOptions {
  double momentum = 0.95;
  bool nesterov = true;
  int64_t ns_steps = 5;
  bool match_adamw = true;
};

/// Updates `momentum` in place, and returns it orthogonalized and scaled: what a learning rate of 1
/// subtracts from the weight. All are fp32 [out_features, in_features].
Tensor muon_step(const Tensor& momentum, const Tensor& grad, const MuonOptions& options);

}  // namespace burnish::optim
