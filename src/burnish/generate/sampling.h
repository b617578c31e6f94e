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

  /// A copy, with the values that `fields` sets.
  [[nodiscard]] SamplingParams updated(const Fields& fields) const;
};

/// What sampling one token needs besides its logits.
struct SampleInput {
  double uniform;                    // in [0, 1)
  std::span<const int32_t> history;  // the tokens that the repetition penalty applies to
};

struct SampledToken {
  int32_t token;
  float log_prob;  // after the penalty and temperature, but before top-k, top-p and min-p
};

/// Samples one token for each row of fp32 logits [rows, vocab_size], which are overwritten. On an
/// accelerator, only the results are copied to the host.
std::vector<SampledToken> sample(const Tensor& logits, std::span<const SampleInput> inputs,
                                 const SamplingParams& sampling);

}  // namespace burnish::generate
