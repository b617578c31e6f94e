#pragma once

#include "burnish/nn/params/parameters.h"
#include "burnish/nn/spec.h"
#include "burnish/ops/pointwise/norm.h"

namespace burnish::nn {

class Norm {
 public:
  /// The weight has the product of `shape` elements. Column-parallel, a tensor rank has a slice.
  Norm(Parameters& parameters, const NormSpec& spec, const std::vector<int64_t>& shape,
       Sharding sharding = Sharding::kReplicated);

  /// A norm without a weight gets a constant one, equal to `gain`.
  [[nodiscard]] ops::NormWeights weights(at::Device device, double gain = 1) const;
  /// RMSNorm or LayerNorm over each group of `shape.back()` features. Returns x's dtype.
  [[nodiscard]] Tensor forward(const Tensor& x, double gain = 1) const;

 private:
  [[nodiscard]] ops::NormWeights weightless(at::Device device, double gain) const;

  NormSpec spec_;
  int64_t group_size_;
  bool is_grouped_;           // the weight spans several groups
  comm::Group reduce_group_;  // the tensor ranks that one group is split across
  const ops::Weight* weight_ = nullptr;
  const ops::Weight* bias_ = nullptr;
};

}  // namespace burnish::nn
