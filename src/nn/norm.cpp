#include "burnish/nn/norm.h"

#include "burnish/nn/token_split.h"
#include "burnish/ops/autograd.h"

namespace burnish::nn {

Norm::Norm(Parameters& parameters, const NormSpec& spec, const std::vector<int64_t>& shape, Cut cut)
    : spec_(spec),
      run_(shape.back()),
      has_runs_(shape.size() > 1),
      over_(cut == Cut::kRows && !has_runs_ ? parameters.mesh().tensor : comm::Group()) {
  if (spec.name.empty()) return;
  const int64_t size = c10::multiply_integers(shape);
  const Traits traits{spec.kind == NormSpec::kRmsFromOne ? Traits::kZero : Traits::kUsual,
                      has_runs_ ? shape : std::vector<int64_t>()};
  weight_ = parameters.vectors.add({{spec.name + ".weight", size, {}, traits}}, 0, false, cut);
  if (spec.kind == NormSpec::kLayer) bias_ = parameters.vectors.add({{spec.name + ".bias", size}});
}

ops::NormWeights Norm::weightless(at::Device device, double gain) const {
  const Tensor weight = ops::empty({run_}, at::TensorOptions(device).dtype(at::kFloat)).fill_(gain);
  return {{weight}, {}, spec_.kind >= NormSpec::kLayer, spec_.eps};
}

ops::NormWeights Norm::weights(at::Device device, double gain) const {
  if (weight_ == nullptr) return weightless(device, gain);
  ops::NormWeights weights{*weight_, bias_ != nullptr ? *bias_ : ops::Weight{},
                           spec_.kind >= NormSpec::kLayer, spec_.eps};
  if (spec_.kind == NormSpec::kRmsFromOne) weights.weight.value = weight_->value + 1;
  return weights;
}

Tensor Norm::forward(const Tensor& x, double gain) const {
  const ops::NormWeights own = weights(x.device(), gain);
  if (!over_.alone()) {
    const Tensor wide = x.to(at::kFloat);
    const Tensor mean = sum_over(wide.square().sum(1, true), over_) / run_;
    return (wide * (mean + spec_.eps).rsqrt() * ops::leaf(own.weight)).to(x.dtype());
  }
  const Tensor y = ops::add_norm(x.reshape({x.numel() / run_, run_}), {},
                                 has_runs_ ? weightless(x.device(), 1) : own, x.scalar_type())
                       .y.view(x.sizes());
  return has_runs_ ? (y * ops::leaf(own.weight)).to(x.dtype()) : y;
}

}  // namespace burnish::nn
