#pragma once

#include "burnish/models/io/stored_model.h"

/// What rounding does to the change from a base to the model that was made from it.
namespace burnish::weights {

/// Sums over the tensors that changed.
struct RoundingStats {
  double delta_sq = 0;         // |changed - base|^2
  double error_sq = 0;         // |changed - saved|^2
  double error_dot_delta = 0;  // (changed - saved) . (changed - base)

  /// Adds the same rows of one tensor: `changed` in fp32, the others in any type.
  void add(const Tensor& base, const Tensor& changed, const Tensor& saved, double weight = 1);
};

/// A few rows from the middle of a tensor, as a matrix.
store::StoredTensor sample_rows(const store::StoredTensor& tensor);
/// How many of the tensor's elements each of those stands for.
double sample_weight(const store::StoredTensor& tensor);

/// For rounding `trained` to `type`, from a sample of each tensor. The models have one config.
RoundingStats estimate_rounding(const models::StoredModel& base, const models::StoredModel& trained,
                                at::ScalarType type);

/// `model`, with the weights of `other` wherever name and shape agree.
models::StoredModel overlay_weights(const models::StoredModel& model,
                                    const store::StoredTensors& other);

/// The base weights of a loaded model, which must outlive them. They are not copied. On several
/// ranks, all must read the same tensors in the same order.
store::StoredTensors weights_in_memory(models::Model& model);

}  // namespace burnish::weights
