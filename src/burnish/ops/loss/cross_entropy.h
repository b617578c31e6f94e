#pragma once

#include <functional>

#include "burnish/kernels/arguments.h"
#include "burnish/ops/loss/lm_head.h"
#include "burnish/ops/loss/logit_chunks.h"

namespace burnish::ops {

using kernels::TokenScore;

struct CrossEntropyOptions {
  double label_smoothing = 0;
  bool scale_by_probability = false;  // each loss times its target's probability, held constant
  double z_loss = 0;                  // the factor of the squared log-sum-exp
  double softcap = 0;  // if not 0, each logit is first taken to softcap * tanh(logit / softcap)
  int64_t ignore_index = -100;  // a row with this target gives zeros
};

/// With the weights known beforehand, one pass gives the gradient too. It is returned, and not put
/// in a graph, because no later factor could be applied to what was already added up.
struct CrossEntropyResult {
  Tensor scores;  // fp32 [rows, kTokenScores], not weighted
  Tensor grad;    // of sum(weights * losses) with respect to the input; undefined without weights
};

/// Returns the scores, and given `weights`, fills `grad`. `targets` is int64 [rows], and `weights`
/// is fp32 [rows]. A stray target is refused on the CPU, and elsewhere gives NaN.
Tensor cross_entropy_into(const Tensor& grad, const Tensor& logits, const Tensor& targets,
                          const Tensor& weights, const CrossEntropyOptions& options = {});
/// The gradient is in `grad_type`, and takes the logits' memory unless it is wider.
CrossEntropyResult cross_entropy_in_place(const Tensor& logits, const Tensor& targets,
                                          const Tensor& weights, at::ScalarType grad_type,
                                          const CrossEntropyOptions& options = {});
/// The gradient is fp32.
CrossEntropyResult cross_entropy_reference(const Tensor& logits, const Tensor& targets,
                                           const Tensor& weights,
                                           const CrossEntropyOptions& options = {});

/// Throws if a host tensor of targets has one that is neither a class nor ignored.
void check_targets(const Tensor& targets, int64_t classes, int64_t ignore_index);

/// Takes logits to limit * tanh(logits / limit), in place. A limit of 0 leaves them.
void softcap_logits(const Tensor& logits, double limit);
/// The slope of that at each capped logit.
Tensor softcap_gradient(const Tensor& capped, double limit);

/// The cross-entropy of a head's logits, a chunk of rows at a time. Given weights, it adds the
/// head's gradient at once. A `chunk_bytes` of 0 suits the device.
CrossEntropyResult linear_cross_entropy(const Tensor& hidden, const LmHead& head,
                                        const Tensor& targets, const Tensor& weights,
                                        const CrossEntropyOptions& options = {},
                                        int64_t chunk_bytes = 0);
CrossEntropyResult linear_cross_entropy_reference(const Tensor& hidden, const LmHead& head,
                                                  const Tensor& targets, const Tensor& weights,
                                                  const CrossEntropyOptions& options = {});

/// For weights that depend on the scores. Where the softmax of all rows takes no more than two
/// chunks it is kept until they are known, and otherwise the logits are made a second time.
CrossEntropyResult linear_cross_entropy_deferred(
    const Tensor& hidden, const LmHead& head, const Tensor& targets,
    const std::function<Tensor(const Tensor& scores)>& weigh, int64_t chunk_bytes = 0,
    double softcap = 0);

}  // namespace burnish::ops
