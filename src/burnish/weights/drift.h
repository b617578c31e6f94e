#pragma once

#include "burnish/generate/generate.h"
#include "burnish/weights/rounding_error.h"

/// How far an export lies from the model that was trained.
namespace burnish::weights {

struct WeightDrift {
  double relative_error =
      0;  // the length of the difference of all weights, over that of the weights
  RoundingStats stats;
};

/// Reads a few rows at a time. `base` is what `trained` was made from, or null.
WeightDrift compare_weights(const models::StoredModel& trained, const models::StoredModel& exported,
                            const models::StoredModel* base);

/// Means over the tokens of some rows.
struct OutputDrift {
  double kl_divergence = 0;   // Kullback-Leibler, in nats
  double top1_agreement = 0;  // the share with the same likeliest token
  double max_logit_difference = 0;
  double perplexity = 0;
  /// With a base. A model's margin is sum_v (p_trained - p_base)[v] * log p_model[v]: how far it
  /// prefers the tokens that training made likelier to those that it made less likely. This is the
  /// share of the trained model's gain in margin that the other model misses, with its standard
  /// error added in quadrature. Noise that is unrelated to the change averages out of it, until it
  /// is so large that the gain cannot be told.
  double change_lost = 0;
};

/// Keeps a model's predictions, so that only one model need be in memory at a time.
class LogitsProbe {
 public:
  /// An adapter is not folded in here, so that folding is put to the test too.
  LogitsProbe(const models::StoredModel& trained, std::vector<generate::Tokens> rows,
              const models::LoadOptions& load, const models::StoredModel* base);

  [[nodiscard]] double perplexity() const { return compare(logits_).perplexity; }
  /// Of the base from the trained model, or 0 with no base.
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
