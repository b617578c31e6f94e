#pragma once

#include "burnish/kernels/arguments.h"
#include "burnish/ops/tensor.h"

namespace burnish::ops {

using kernels::Activation;

/// f(x). With `gated`, x is [tokens, 2 * width] and the result is f(x[:width]) * x[width:], which
/// is SwiGLU for SiLU and GeGLU for GELU.
Tensor activation(const Tensor& x, Activation function, bool gated);
Tensor activation_plain(const Tensor& x, Activation function, bool gated);

}  // namespace burnish::ops
