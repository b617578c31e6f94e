#include "burnish/nn/layers/norm.h"

#include "burnish/nn/parallel/tensor_parallel.h"
#include "burnish/ops/runtime/autograd.h"

namespace burnish::nn {

Norm::Norm(Parameters& parameters, const NormSpec& spec, const std::vector<int64_t>& shape,
           Sharding sharding)
    : spec_(spec),
      group_size_(shape.back()),
      is_grouped_(shape.size() > 1),
      reduce_group_(sharding == Sharding::kColumnParallel && !is_grouped_ ? parameters.mesh().tensor
                                                                          : comm::Group()) {
  if (spec.name.empty()) return;
  const int64_t size = c10::multiply_integers(shape);
  const ParamTraits traits{
      spec.kind == NormSpec::kRmsZeroCentered ? ParamTraits::kZero : ParamTraits::kDefault,
      is_grouped_ ? shape : std::vector<int64_t>()};
  weight_ = parameters.vectors.add({{spec.name + ".weight", size, {}, traits}}, 0, false, sharding);
  if (spec.kind == NormSpec::kLayer) bias_ = parameters.vectors.add({{spec.name + ".bias", size}});
}

ops::NormWeights Norm::weightless(at::Device device, double gain) const {
  const Tensor weight =
      ops::empty({group_size_}, at::TensorOptions(device).dtype(at::kFloat)).fill_(gain);
  return {{weight}, {}, spec_.kind >= NormSpec::kLayer, spec_.eps};
}

ops::NormWeights Norm::weights(at::Device device, double gain) const {
  if (weight_ == nullptr) return weightless(device, gain);
  ops::NormWeights weights{*weight_, bias_ != nullptr ? *bias_ : ops::Weight{},
                           spec_.kind >= NormSpec::kLayer, spec_.eps};
  if (spec_.kind == NormSpec::kRmsZeroCentered) weights.weight.value = weight_->value + 1;
  return weights;
}

Tensor Norm::forward(const Tensor& x, double gain) const {
  const ops::NormWeights params = weights(x.device(), gain);
  if (!reduce_group_.is_single_rank()) {
    const Tensor upcast = x.to(at::kFloat);
    const Tensor mean =
        all_reduce_with_grad(upcast.square().sum(1, true), reduce_group_) / group_size_;
    return (upcast * (mean + spec_.eps).rsqrt() * ops::leaf(params.weight)).to(x.dtype());
  }
  const Tensor y = ops::add_norm(x.reshape({x.numel() / group_size_, group_size_}), {},
                                 is_grouped_ ? weightless(x.device(), 1) : params, x.scalar_type())
                       .y.view(x.sizes());
  return is_grouped_ ? (y * ops::leaf(params.weight)).to(x.dtype()) : y;
}

}  // namespace burnish::nn
