#pragma once

#include "burnish/ops/loss/lm_head.h"

/// The generalised Jensen-Shannon divergence of a student S from a teacher T. With the mixture
/// M = beta T + (1 - beta) S it is beta KL(T | M) + (1 - beta) KL(S | M). At a beta of 0 it is
/// taken to be KL(T | S), and at 1, KL(S | T).
namespace burnish::ops {

struct DivergenceResult {
  Tensor losses;  // fp32 [rows]
  Tensor grad;  // of weight * sum(losses) with respect to the student; undefined for a weight of 0
};

/// Of two sets of fp32 logits, both of which are overwritten.
DivergenceResult divergence_in_place(const Tensor& student, const Tensor& teacher, double beta,
                                     double weight, at::ScalarType grad_type);
/// The gradient is fp32.
DivergenceResult divergence_reference(const Tensor& student, const Tensor& teacher, double beta,
                                      double weight);

/// Hidden states with their head.
struct LmHeadInput {
  Tensor hidden;       // [rows, width]
  Weight head;         // [classes, width]
  double softcap = 0;  // of the logits
  Weight extra;        // as in Head

  [[nodiscard]] LmHead lm_head() const { return {.weight = head, .extra = extra}; }
};

/// Chunk by chunk, over the classes that both heads have. The head's gradient is added to its sum.
/// A `chunk_bytes` of 0 suits the device.
DivergenceResult linear_divergence(const LmHeadInput& student, const LmHeadInput& teacher,
                                   double beta, double weight, int64_t chunk_bytes = 0);

}  // namespace burnish::ops
