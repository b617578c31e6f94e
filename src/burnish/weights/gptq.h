#pragma once

#include <set>

#include "burnish/generate/generate.h"
#include "burnish/models/model.h"
#include "burnish/weights/output_folder.h"
#include "burnish/weights/quantize.h"

/// GPTQ (Frantar et al., 2023): columns are rounded in turn, and those still to come make up for
/// each error, as far as the inputs' correlations allow.
namespace burnish::weights {

struct GptqResult {
  Tensor quantized;  // as Scheme::codes gives them
  Tensor scales;
};

/// For the matrices that take one input.
class Gptq {
 public:
  /// `moments` is the sum of x' x over the inputs.
  explicit Gptq(const Tensor& moments);

  /// Scales are fixed first, so columns can go in order of importance and still need no index.
  [[nodiscard]] GptqResult quantize(const Tensor& matrix, const QuantScheme& scheme) const;

 private:
  [[nodiscard]] Tensor search_scales(const Tensor& matrix, const QuantScheme& scheme) const;

  Tensor hessian_diag_;  // of each column's input
  Tensor act_order_;
  Tensor
      inverse_factor_;  // [in, in], upper: the share of a column's error that each later one takes
};

/// Quantises those of the matrices `names` that the rows pass through, layer by layer. Each layer
/// sees the errors of those before it, as the model is left with the rounded weights. `exact` has
/// the weights to round.
std::map<std::string, PackedWeight> calibrate(
    models::Model& model, const store::StoredTensors& exact, const std::set<std::string>& names,
    const QuantScheme& scheme, const std::vector<generate::Tokens>& rows, const Progress& progress);

}  // namespace burnish::weights
