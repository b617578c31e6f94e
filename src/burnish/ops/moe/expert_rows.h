#pragma once

#include <limits>

#include "burnish/ops/runtime/tensor.h"

/// What an expert layer does between its GEMMs. Only `gated` records a graph.
namespace burnish::ops {

/// g * sigmoid(sharpness * g) * (v + offset), with g at most `limit` and v within it. By default,
/// that is SwiGLU.
struct GateOptions {
  double alpha = 1;
  double limit = std::numeric_limits<float>::infinity();
  double offset = 0;
};

/// A row of x holds g and then v. The result's rows are multiplied by the fp32 `scales`.
Tensor gate_forward(const Tensor& x, const Tensor& scales, const GateOptions& gate);
/// Returns x's gradient, and fills that of the scales.
Tensor gate_backward(const Tensor& x, const Tensor& scales, const GateOptions& gate,
                     const Tensor& grad_y, const Tensor& grad_scales);

/// The same with no scales.
Tensor clamped_swiglu(const Tensor& x, const GateOptions& gate);

/// For each row of `sources`, the sum of those rows of x, taken in fp32. A source of -1 is none.
Tensor sum_rows(const Tensor& x, const Tensor& sources);

/// x's rows `sources`.
Tensor gather_rows(const Tensor& x, const Tensor& sources);

}  // namespace burnish::ops
