#pragma once

#include <set>

#include "burnish/generate/generate.h"
#include "burnish/models/model.h"
#include "burnish/weights/output_folder.h"
#include "burnish/weights/quantize.h"

/// GPTQ (Frantar et al., 2023): quantizes one column at a time, and updates the remaining columns
/// to compensate for the error, using the Hessian of the layer's inputs.
namespace burnish::weights {

struct GptqResult {
  Tensor quantized;  // in the form that QuantScheme::quantize returns
  Tensor scales;
};

/// Quantizes the weights that share one input.
class Gptq {
 public:
  /// `hessian` is X^T X over the calibration inputs, [in, in].
  explicit Gptq(const Tensor& hessian);

  /// Uses activation order with static groups: scales are fixed first, so no g_idx is needed.
  [[nodiscard]] GptqResult quantize(const Tensor& matrix, const QuantScheme& scheme) const;

 private:
  [[nodiscard]] Tensor search_scales(const Tensor& matrix, const QuantScheme& scheme) const;

  Tensor hessian_diag_;
  Tensor act_order_;
  Tensor inverse_factor_;  // [in, in], upper triangular: how errors propagate to later columns
};

/// Quantizes, layer by layer, those weights in `names` that the calibration sequences reach.
/// `model` is left with the quantized values, so each layer sees the errors of earlier ones.
/// `original` has the weights to quantize.
std::map<std::string, PackedWeight> calibrate(models::Model& model,
                                              const store::StoredTensors& original,
                                              const std::set<std::string>& names,
                                              const QuantScheme& scheme,
                                              const std::vector<generate::Tokens>& sequences,
                                              const Progress& progress);

}  // namespace burnish::weights
