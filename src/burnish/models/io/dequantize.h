#pragma once

#include "burnish/core/fields.h"
#include "burnish/store/safetensors.h"

/// Dequantizes checkpoints in block-scaled FP8, MXFP4 or compressed-tensors as they are read.
namespace burnish::models {

/// Rejects any other `quantization_config`.
void check_quantization_config(const Fields& config);

/// Replaces each quantized weight and its scales with one lazily dequantized tensor.
void dequantize_checkpoint(store::StoredTensors& stored, const Fields& config);

}  // namespace burnish::models
