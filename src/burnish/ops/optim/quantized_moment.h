#pragma once

#include "burnish/kernels/arguments.h"
#include "burnish/ops/runtime/tensor.h"

namespace burnish::ops {

using kernels::kMomentBlock;

/// An optimizer's moment in 8 bits. Each block of values has its largest magnitude as its scale:
///
///   a mean            = scale * (code / 127)^2, with the sign of the code, an int8
///   a mean of squares = scale * (code / 255)^4, and its code is 0 only if it is
///
/// So the first reaches down to 1/16,000 of the scale, and the second's root to 1/65,000.
struct QuantizedMoment {
  Tensor data;    // uint8
  Tensor scales;  // fp32
  bool second_moment = false;
};

/// Rounds at random, since a step may change a moment by far less than one code. Values that were
/// decoded get their codes back, whatever the seed.
void quantize_moment(const QuantizedMoment& into, const Tensor& values, uint32_t seed);
Tensor dequantize_moment(const QuantizedMoment& moment);

}  // namespace burnish::ops
