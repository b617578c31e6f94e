#pragma once

#include "burnish/kernels/arguments.h"
#include "burnish/ops/tensor.h"

namespace burnish::ops {

using kernels::TokenScore;

struct CrossEntropyOptions {
  double label_smoothing = 0;
  bool scale_by_probability = false;  // each loss times its target's probability, held constant
};

/// With the weights known beforehand, one pass gives the gradient too. It is returned, and not put
/// in a graph, because no later factor could be applied to what was already added up.
struct CrossEntropy {
  Tensor scores;  // fp32 [rows, kTokenScores], not weighted
  Tensor grad;    // of sum(weights * losses) with respect to the input; undefined without weights
};

/// `targets` is int64 [rows], and `weights` is fp32 [rows] or undefined. The gradient is in
/// `grad_type`, which is no wider than the logits, and may take their memory.
CrossEntropy cross_entropy_in_place(const Tensor& logits, const Tensor& targets,
                                    const Tensor& weights, at::ScalarType grad_type,
                                    const CrossEntropyOptions& options = {});
CrossEntropy cross_entropy_plain(const Tensor& logits, const Tensor& targets, const Tensor& weights,
                                 at::ScalarType grad_type, const CrossEntropyOptions& options = {});

/// The fp32 logits that `linear_cross_entropy` holds at a time.
constexpr int64_t kLogitChunkBytes = int64_t{96} << 20;

/// The cross-entropy of hidden[rows, width] head', a chunk of rows at a time. Given weights, it
/// adds the head's gradient into `head.grad` at once.
CrossEntropy linear_cross_entropy(const Tensor& hidden, const Weight& head, const Tensor& targets,
                                  const Tensor& weights, const CrossEntropyOptions& options = {},
                                  int64_t chunk_bytes = kLogitChunkBytes);
CrossEntropy linear_cross_entropy_plain(const Tensor& hidden, const Weight& head,
                                        const Tensor& targets, const Tensor& weights,
                                        const CrossEntropyOptions& options = {});

}  // namespace burnish::ops
