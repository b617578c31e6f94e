#pragma once

#include "burnish/ops/quant/quantized.h"

/// What codes stand for. All are fp32, on the CPU, and rising.
namespace burnish::ops {

/// The 16 levels of a 4-bit code.
Tensor codebook_of(QuantType code);
/// The 256 levels of an 8-bit scale, from -1 to 1: the dynamic tree of Dettmers (2016).
const Tensor& scale_codebook();

/// The place of the level that is nearest to each value, as int32. A tie goes to the lower one.
Tensor nearest_index(const Tensor& values, const Tensor& levels);
/// The byte for each of some scales from -1 to 1.
Tensor nearest_scale_index(const Tensor& values);

}  // namespace burnish::ops
