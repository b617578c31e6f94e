#pragma once

#include "burnish/core/fields.h"
#include "burnish/models/io/weight_bindings.h"
#include "burnish/nn/spec.h"
#include "burnish/ops/quant/fake_quant.h"

/// Transforms applied to base weights as they are read: quantization and vocabulary resizing.
namespace burnish::models {

/// To and from JSON with `code`, `block` and `double_quant`.
ops::QuantFormat parse_quant_format(const Fields& fields);
std::string to_json_string(const ops::QuantFormat& format);

/// The safetensors metadata key for the settings of quantization-aware training (QAT).
constexpr const char* kFakeQuantKey = "burnish_rounding_v1";

/// To and from JSON with `bits`, `group` and `activations`.
ops::FakeQuant parse_fake_quant(const Fields& fields);
std::string to_json_string(const ops::FakeQuant& fake_quant);

/// Makes each tensor that `bindings` marks as quantized read as dequantize(quantize(weight)).
void quantize_dequantize(store::StoredTensors& stored, const std::vector<WeightBinding>& bindings,
                         const ops::QuantFormat& format);

/// Truncates or extends a matrix to `count` rows. New rows are the mean of the existing ones.
store::StoredTensor resize_rows(const store::StoredTensor& matrix, int64_t count);
/// Resizes the stored embedding and LM head to the model's vocab_size.
void resize_embeddings(store::StoredTensors& stored, const nn::DecoderSpec& model,
                       int64_t stored_rows);

}  // namespace burnish::models
