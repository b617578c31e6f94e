#pragma once

#include <optional>
#include <vector>

#include "burnish/core/fields.h"
#include "burnish/ops/loss/completions.h"

/// The losses of DPO (Rafailov et al., 2023) and KTO (Ethayarajh et al., 2024), from per-token
/// log-probabilities. They are cheap, so they use ATen and autograd. Names and defaults are TRL's.
namespace burnish::ops {

struct DpoOptions {
  enum Type : uint8_t {
    kSigmoid,
    kSigmoidNorm,
    kHinge,
    kIpo,
    kRobust,
    kExoPair,
    kNcaPair,
    kBcoPair,
    kSppoHard,
    kAot,
    kAotUnpaired,
    kApoZero,
    kApoDown,
    kDiscopop,
    kUdpo,
    kSft,
    kSimpo,
    kOrpo,
    kDpop,
  };
  enum Divergence : uint8_t { kReverseKl, kForwardKl, kJensenShannon, kAlpha };

  std::vector<Type> types{kSigmoid};
  std::vector<double> weights{1};
  double beta = 0.1;
  double label_smoothing = 0;
  Divergence divergence = kReverseKl;
  double alpha = 0.5;
  std::optional<double> ld_alpha;
  bool use_weighting = false;
  double discopop_tau = 0.05;
  double simpo_gamma = 0.5;
  double dpop_lambda = 50;

  static DpoOptions read(const Fields& fields);
  [[nodiscard]] bool needs_reference() const;
  /// Whether one pair's gradient depends on the other pairs.
  [[nodiscard]] bool couples_pairs() const;
};

struct PreferenceTerms {
  Tensor loss;
  Tensor log_probs;  // per completion
  Tensor rewards;    // per completion
};

/// Completion 2i is pair i's chosen, and 2i + 1 its rejected. `reference` holds the reference
/// model's log-probabilities, if they are needed. `log_squares`, each token's log(sum(p^2)), is for
/// `use_weighting`.
PreferenceTerms dpo_loss(const Tensor& log_probs, const Tensor& reference,
                         const Completions& completions, const DpoOptions& options,
                         const Tensor& log_squares = {});

struct KtoOptions {
  bool uses_kl = true;  // false for apo_zero_unpaired
  double beta = 0.1;
  double desirable_weight = 1;
  double undesirable_weight = 1;

  static KtoOptions read(const Fields& fields);
};

/// `desirable` is bool [completions], and `kl` is a scalar.
PreferenceTerms kto_loss(const Tensor& log_probs, const Tensor& reference,
                         const Completions& completions, const Tensor& desirable, const Tensor& kl,
                         const KtoOptions& options);

}  // namespace burnish::ops
