#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "burnish/core/fields.h"
#include "burnish/ops/runtime/tensor.h"

namespace burnish::generate {

/// Applied in transformers' order: penalty, temperature, top-k, top-p, min-p.
struct SamplingParams {
  double temperature = 0;  // 0 is greedy
  int64_t top_k = 0;       // 0 is off
  double top_p = 1;
  double min_p = 0;
  double repetition_penalty = 1;

  /// The fields of these names, with this one's values as the defaults.
  [[nodiscard]] SamplingParams updated(const Fields& fields) const;
};

/// What picking one token needs besides its logits.
struct SampleInput {
  double uniform;                    // in [0, 1)
  std::span<const int32_t> history;  // the tokens that the penalty is on
};

struct SampledToken {
  int32_t token;
  float log_prob;  // after the penalty and the temperature, and before any token is ruled out
};

/// Picks one token for each row of fp32 logits, which are overwritten. Off the CPU the work is done
/// on the device, and only the picks are read.
std::vector<SampledToken> sample(const Tensor& logits, std::span<const SampleInput> draws,
                                 const SamplingParams& sampling);

}  // namespace burnish::generate
