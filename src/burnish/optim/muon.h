#pragma once

#include "burnish/ops/runtime/tensor.h"

namespace burnish::optim {

/// As torch.optim.Muon's, but that steps are by default as large as AdamW's, so that one learning
/// rate suits both the matrices and the rest.
struct MuonOptions {
  double momentum = 0.95;
  bool nesterov = true;
  int64_t ns_steps = 5;
  bool match_adamw = true;
};

/// Moves `momentum` in place, and returns what a learning rate of 1 takes from the matrix: its
/// momentum with all singular values brought near 1. All are fp32 [outputs, inputs].
Tensor muon_step(const Tensor& momentum, const Tensor& grad, const MuonOptions& options);

}  // namespace burnish::optim
