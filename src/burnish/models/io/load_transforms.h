#pragma once

#include "burnish/core/fields.h"
#include "burnish/models/io/weight_bindings.h"
#include "burnish/nn/spec.h"
#include "burnish/ops/quant/fake_quant.h"

/// What is done to a base as it is read: quantising, and a change of vocabulary.
namespace burnish::models {

/// From and to an object with `code`, `block` and `double_quant`.
ops::QuantFormat parse_quant_format(const Fields& fields);
std::string to_json_string(const ops::QuantFormat& format);

/// In the metadata of trained weights: how quantisation-aware training rounded them, if it did.
constexpr const char* kFakeQuantKey = "burnish_rounding_v1";

/// From and to an object with `bits`, `group` and `activations`.
ops::FakeQuant parse_fake_quant(const Fields& fields);
std::string to_json_string(const ops::FakeQuant& rounding);

/// Has those of the stored tensors that `layout` holds as codes give the values of their codes.
void quantize_dequantize(store::StoredTensors& stored, const std::vector<WeightBinding>& layout,
                         const ops::QuantFormat& format);

/// A matrix with rows cut off its end, or added there. New ones are the others' mean.
store::StoredTensor resize_rows(const store::StoredTensor& table, int64_t count);
/// Gives the stored embedding and head the model's number of rows.
void resize_embeddings(store::StoredTensors& stored, const nn::DecoderSpec& model,
                       int64_t stored_rows);

}  // namespace burnish::models
