#pragma once

#include <limits>

#include "burnish/ops/runtime/tensor.h"

/// The MoE ops between the experts' GEMMs. Only `clamped_swiglu` records an autograd graph.
namespace burnish::ops {

/// g * sigmoid(alpha * g) * (v + offset), with g clamped to at most `limit` and v to [-limit,
/// limit]. The defaults give SwiGLU.
struct GateOptions {
  double alpha = 1;
  double limit = std::numeric_limits<float>::infinity();
  double offset = 0;
};

/// A row of x is [g, v]. The result's rows are multiplied by the fp32 `scales`.
Tensor gate_forward(const Tensor& x, const Tensor& scales, const GateOptions& gate);
/// Returns x's gradient, and fills that of the scales.
Tensor gate_backward(const Tensor& x, const Tensor& scales, const GateOptions& gate,
                     const Tensor& grad_y, const Tensor& grad_scales);

/// The same without scales.
Tensor clamped_swiglu(const Tensor& x, const GateOptions& gate);

/// For each row of `sources`, the fp32 sum of those rows of x. An index of -1 is skipped.
Tensor sum_rows(const Tensor& x, const Tensor& sources);

/// x[sources].
Tensor gather_rows(const Tensor& x, const Tensor& sources);

}  // namespace burnish::ops
