#include "burnish/optim/muon.h"

#include <algorithm>
#include <cmath>

#include "burnish/ops/linear/gemm.h"

namespace burnish::optim {
namespace {

/// Newton-Schulz iteration in bf16, with the quintic coefficients of Jordan et al. (2024).
Tensor orthogonalize(const Tensor& matrix, int64_t steps) {
  const bool tall = matrix.size(0) > matrix.size(1);
  Tensor x = (matrix / matrix.square().sum().sqrt_().clamp_min_(1e-7)).to(at::kBFloat16);
  if (tall) x = x.t().contiguous();
  for (int64_t step = 0; step < steps; ++step) {
    const Tensor gram = ops::gemm(x, x.t());
    const Tensor factor = gram * -4.775;
    ops::gemm_into(factor, gram, gram, {.alpha = 2.0315, .accumulate = true});
    const Tensor next = x * 3.4445;
    ops::gemm_into(next, factor, x, {.accumulate = true});
    x = next;
  }
  return (tall ? x.t() : x).to(at::kFloat);
}

}  // namespace

Tensor muon_step(const Tensor& momentum, const Tensor& grad, const MuonOptions& options) {
  momentum.lerp_(grad, 1 - options.momentum);
  const auto outputs = static_cast<double>(grad.size(0));
  const auto inputs = static_cast<double>(grad.size(1));
  return orthogonalize(options.nesterov ? grad.lerp(momentum, options.momentum) : momentum,
                       options.ns_steps)
      .mul_(options.match_adamw ? 0.2 * std::sqrt(std::max(outputs, inputs))
                                : std::sqrt(std::max(1.0, outputs / inputs)));
}

}  // namespace burnish::optim
