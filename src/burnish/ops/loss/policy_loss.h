#pragma once

#include <optional>

#include "burnish/core/fields.h"
#include "burnish/ops/loss/completions.h"

/// GRPO's losses (Shao et al., 2024) and its variants, from per-token log-probabilities, in ATen.
/// Names and defaults are TRL's.
namespace burnish::ops {

struct PolicyOptions {
  enum Type : uint8_t { kDapo, kGrpo, kBnpo, kDrGrpo, kLuspo, kCispo, kSapo, kVespo };

  /// A setting for positive advantages, and one for negative.
  struct BySign {
    double positive;
    double negative;
  };

  Type type = kDapo;
  double beta = 0;
  double epsilon_low = 0.2;
  double epsilon_high = 0.2;
  std::optional<double> delta;
  BySign sapo_temperature{1, 1.05};
  BySign vespo_k{2, 3};
  BySign vespo_lambda{3, 2};
  bool sequence_level_ratios = false;
  bool use_bias_correction_kl = true;
  std::optional<double> off_policy_threshold;
  double top_entropy_quantile = 1;
  int64_t max_completion_length = 512;

  static PolicyOptions read(const Fields& fields);
  [[nodiscard]] bool clips() const { return type < kCispo; }
};

/// All but `advantages` have one value for each token.
struct PolicyInputs {
  Tensor log_probs;
  Tensor old_log_probs;  // undefined if the completions are on-policy
  Tensor ref_log_probs;  // needed if beta is not 0
  Tensor entropy;        // needed for an entropy quantile
  Tensor advantages;
  std::optional<double>
      token_count;  // the denominator of dapo, cispo and vespo; by default, these tokens
};

struct PolicyTerms {
  Tensor loss;
  Tensor ratio;  // per token, or with `sequence_level_ratios` per completion
  Tensor kl;     // per token, if beta is not 0
  Tensor phi;    // vespo's per-completion factor
};

/// An empty completion adds no loss, but counts in a mean over completions.
PolicyTerms policy_loss(const PolicyInputs& in, const Completions& completions,
                        const PolicyOptions& options);

}  // namespace burnish::ops
