#pragma once

#include "burnish/comm/group.h"
#include "burnish/nn/spec.h"

namespace burnish::nn {

/// How one update's tokens fall on the experts, and the auxiliary loss that evens them out.
///
/// Over all tokens and layers, let f be how often an expert is among a token's most probable, and p
/// its mean probability. The loss is experts * sum(f p), as in transformers. Its slope needs the
/// whole update's f, so all tokens are counted before any backward pass.
class ExpertLoad {
 public:
  /// `pull` multiplies the loss's gradient. It may be 0.
  ExpertLoad(const DecoderSpec& model, at::Device device, double pull);

  [[nodiscard]] bool has_aux_loss() const { return aux_loss_coef_ != 0; }
  /// While it is set, `note` counts. Passes that come again must not.
  bool counting = false;

  /// Takes one layer's choices for some tokens, each of which stands for `repeats`. Returns
  /// `weights`, by way of a node that sends the loss's gradient to the logits. A layer that
  /// gives none has no part in the loss.
  [[nodiscard]] Tensor record(int64_t layer, const Tensor& logits, const Tensor& chosen,
                              const Tensor& weights, const Tensor& repeats, bool chosen_by_logits);
  /// Adds up the ranks' counts. Every rank must call it, once all are made.
  void all_reduce(const comm::Group& world) const;

  /// fp32 [layers, experts]: how often each was chosen.
  [[nodiscard]] Tensor counts() const { return sums_.slice(0, 2); }
  [[nodiscard]] Tensor aux_loss() const { return (loss_gradient() * sums_[1]).sum(); }

 private:
  /// The loss's, in each expert's summed probability.
  [[nodiscard]] Tensor loss_gradient() const;

  double aux_loss_coef_;
  int64_t top_k_;
  Tensor sums_;  // of the times among the most probable, of the probabilities, and then `counts`
};

}  // namespace burnish::nn
