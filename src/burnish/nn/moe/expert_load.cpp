#include "burnish/nn/moe/expert_load.h"

#include "burnish/ops/runtime/autograd.h"

namespace burnish::nn {

ExpertLoad::ExpertLoad(const DecoderSpec& model, at::Device device, double aux_loss_coef)
    : aux_loss_coef_(aux_loss_coef),
      top_k_(model.experts()->router.top_k),
      sums_(ops::zeros({2 + std::ssize(model.layers), model.experts()->num_experts},
                       at::TensorOptions(device).dtype(at::kFloat))) {}

Tensor ExpertLoad::record(int64_t layer, const Tensor& logits, const Tensor& expert_ids,
                          const Tensor& weights, const Tensor& multiplicity,
                          bool chosen_by_logits) {
  const auto count = [&](int64_t row, const Tensor& experts) {
    // Summed separately first, since adding 1 to a large fp32 sum would be lost to rounding.
    sums_[row].add_(sums_.new_zeros({sums_.size(1)})
                        .scatter_add_(0, experts.flatten(),
                                      multiplicity.unsqueeze(1).expand_as(experts).flatten()));
  };
  if (counting) count(2 + layer, expert_ids);
  if (!has_aux_loss() || !logits.defined()) return weights;
  const Tensor prob_sums = (logits.softmax(1) * multiplicity.unsqueeze(1)).sum(0);
  if (counting) {
    count(0, chosen_by_logits ? expert_ids
                              : std::get<1>(logits.detach().topk(top_k_, 1, true, false)));
    sums_[1].add_(prob_sums.detach());
  }
  return ops::record({weights, prob_sums}, {weights}, false, [this](const Tensors& grads) {
    return Tensors{grads[0], loss_gradient() * aux_loss_coef_};
  })[0];
}

void ExpertLoad::all_reduce(const comm::Group& world) const { world.all_reduce(sums_); }

Tensor ExpertLoad::loss_gradient() const {
  const Tensor rows = (sums_[0].sum() / top_k_).clamp_min_(1);
  return sums_[0] * sums_.size(1) / rows.square();
}

}  // namespace burnish::nn
