#pragma once

#include "burnish/nn/params/parameters.h"
#include "burnish/nn/spec.h"
#include "burnish/ops/pointwise/norm.h"

namespace burnish::nn {

class Norm {
 public:
  /// Its weight has the product of `shape` elements. Cut by rows, a tensor rank has some of them.
  Norm(Parameters& parameters, const NormSpec& spec, const std::vector<int64_t>& shape,
       Sharding cut = Sharding::kReplicated);

  /// A norm with no weight gets one that is all `gain`.
  [[nodiscard]] ops::NormWeights weights(at::Device device, double gain = 1) const;
  /// Normalises each run of x's rows that is as long as the shape's last size, in x's type.
  [[nodiscard]] Tensor forward(const Tensor& x, double gain = 1) const;

 private:
  [[nodiscard]] ops::NormWeights weightless(at::Device device, double gain) const;

  NormSpec spec_;
  int64_t group_size_;
  bool is_grouped_;           // the weight covers several
  comm::Group reduce_group_;  // the ranks that one run is spread over
  const ops::Weight* weight_ = nullptr;
  const ops::Weight* bias_ = nullptr;
};

}  // namespace burnish::nn
