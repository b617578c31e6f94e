#pragma once

#include "burnish/generate/generate.h"
#include "burnish/weights/rounding_error.h"

/// Measures how far an export is from the trained model, in weights and in outputs.
namespace burnish::weights {

struct WeightDrift {
  double relative_error = 0;  // |trained - exported| / |trained|, over all weights
  RoundingStats stats;
};

/// Streams the weights. `base` is the model that `trained` was fine-tuned from, or null.
WeightDrift compare_weights(const models::StoredModel& trained, const models::StoredModel& exported,
                            const models::StoredModel* base);

/// Statistics over the tokens of some sequences.
struct OutputDrift {
  double kl_divergence = 0;   // KL(trained || other), in nats
  double top1_agreement = 0;  // the fraction of tokens with the same argmax
  double max_logit_difference = 0;
  double perplexity = 0;
  /// Needs a base. A model's margin is sum_v (p_trained - p_base)[v] * log p_model[v]: how much it
  /// prefers the tokens that training made more likely. This is the fraction of the trained model's
  /// margin gain that the other model loses, with its standard error added in quadrature. Noise
  /// that is unrelated to training averages out, until it is large enough to swamp the gain.
  double change_lost = 0;
};

/// Caches the trained model's logits, so that only one model is in memory at a time.
class LogitsProbe {
 public:
  /// Runs any adapter unmerged, so that the comparison checks merging too.
  LogitsProbe(const models::StoredModel& trained, std::vector<generate::Tokens> sequences,
              const models::LoadOptions& load, const models::StoredModel* base);

  [[nodiscard]] double perplexity() const { return compare(logits_).perplexity; }
  /// KL(trained || base), or 0 with no base.
  [[nodiscard]] double base_kl_divergence() const {
    return base_logits_.empty() ? 0 : compare(base_logits_).kl_divergence;
  }
  [[nodiscard]] OutputDrift compare(const models::StoredModel& other) const {
    return compare(logits_of(other));
  }

 private:
  [[nodiscard]] Tensors logits_of(const models::StoredModel& model) const;
  [[nodiscard]] OutputDrift compare(const Tensors& logits) const;

  std::vector<generate::Tokens> sequences_;
  models::LoadOptions load_;
  Tensors logits_;
  Tensors base_logits_;
};

}  // namespace burnish::weights
