#pragma once

#include "burnish/core/fields.h"
#include "burnish/store/safetensors.h"

/// Reads the compressed-tensors format: quantized weights with per-channel or per-group scales.
namespace burnish::models {

constexpr const char* kCompressedTensors = "compressed-tensors";

void check_compression_config(const Fields& quant_config);
/// Replaces each weight's quantized values, scales and shape with one lazily dequantized tensor.
void dequantize_compressed(store::StoredTensors& stored, const Fields& quant_config);

/// Whether the config asks for dynamic per-token int8 activations (W8A8).
bool quantizes_activations(const Fields& config);

}  // namespace burnish::models
