#pragma once

#include "burnish/ops/quant/quantized.h"

/// Quantization codebooks. All are fp32, on the CPU, and ascending.
namespace burnish::ops {

/// The 16 values of a 4-bit format.
Tensor codebook_of(QuantType quant_type);
/// The 256 values of an 8-bit scale, from -1 to 1: dynamic tree quantization (Dettmers, 2016).
const Tensor& scale_codebook();

/// The int32 index of the codebook entry nearest to each value. Ties go to the lower one.
Tensor nearest_index(const Tensor& values, const Tensor& codebook);
/// The uint8 index in `scale_codebook` for each value from -1 to 1.
Tensor nearest_scale_index(const Tensor& values);

}  // namespace burnish::ops
