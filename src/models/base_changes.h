#pragma once

#include "burnish/core/fields.h"
#include "burnish/models/weight_files.h"
#include "burnish/nn/spec.h"
#include "burnish/ops/fake_quant.h"

/// What is done to a base as it is read: quantising, and a change of vocabulary.
namespace burnish::models {

/// From and to an object with `code`, `block` and `double_quant`.
ops::QuantFormat quant_format(const Fields& fields);
std::string text_of(const ops::QuantFormat& format);

/// In the metadata of trained weights: how quantisation-aware training rounded them, if it did.
constexpr const char* kRoundingKey = "burnish_rounding_v1";

/// From and to an object with `bits`, `group` and `activations`.
ops::FakeQuant fake_quant(const Fields& fields);
std::string text_of(const ops::FakeQuant& rounding);

/// Has those of the stored tensors that `layout` holds as codes give the values of their codes.
void round_as_coded(store::StoredTensors& stored, const std::vector<Binding>& layout,
                    const ops::QuantFormat& format);

/// A matrix with rows cut off its end, or added there. New ones are the others' mean.
store::StoredTensor with_row_count(const store::StoredTensor& table, int64_t count);
/// Gives the stored embedding and head the model's number of rows.
void resize_tables(store::StoredTensors& stored, const nn::DecoderSpec& model, int64_t stored_rows);

}  // namespace burnish::models
