#pragma once

#include "burnish/core/fields.h"
#include "burnish/store/safetensors.h"

/// Checkpoints that are published in block-scaled FP8, in MXFP4 or by compressed-tensors. They
/// are widened as they are read.
namespace burnish::models {

/// Refuses any other `quantization_config`.
void check_quantization_config(const Fields& config);

/// Replaces each set of codes and scales by the weight that it stands for.
void dequantize_checkpoint(store::StoredTensors& stored, const Fields& config);

}  // namespace burnish::models
