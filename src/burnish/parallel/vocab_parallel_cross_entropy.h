#pragma once

#include "burnish/nn/decoder.h"
#include "burnish/ops/loss/cross_entropy.h"

/// The fused head, where ranks have some of the vocabulary or some of the targets.
namespace burnish::parallel {

struct HeadOptions {
  double logit_scale = 1;  // of the logits
  ops::CrossEntropyOptions loss;
  /// At most one of these gives the weights of all the batch's targets. With neither, there is no
  /// gradient.
  Tensor weights;
  std::function<Tensor(const Tensor& scores)> weights_fn;
};

/// For Passes::head. The scores are of all the batch's targets, and the gradient is of `hidden`.
ops::CrossEntropyResult vocab_parallel_cross_entropy(const nn::Decoder& model,
                                                     const data::Batch& batch, const Tensor& hidden,
                                                     HeadOptions options);

}  // namespace burnish::parallel
