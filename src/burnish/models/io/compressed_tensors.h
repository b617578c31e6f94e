#pragma once

#include "burnish/core/fields.h"
#include "burnish/store/safetensors.h"

/// Reads the layout of the compressed-tensors library: codes, with a scale for each group of a row.
namespace burnish::models {

constexpr const char* kCompressedTensors = "compressed-tensors";

/// `settings` is a config's quantization_config.
void check_compression_config(const Fields& settings);
/// Replaces each weight's codes, scales and shape by a tensor that reads as floats.
void dequantize_compressed(store::StoredTensors& stored, const Fields& settings);

/// Whether a model's config has servers round the inputs of its linear modules to int8, by token.
bool quantizes_activations(const Fields& config);

}  // namespace burnish::models
