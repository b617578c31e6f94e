#pragma once

#include "burnish/generate/generate.h"
#include "burnish/models/stored_model.h"

/// How far an export lies from the model that was trained.
namespace burnish::weights {

struct WeightDrift {
  double error = 0;  // the length of the difference of all weights, over that of the weights
  /// With an adapter: the squared error of the matrices that it changes, over their squared change,
  /// and at most 1. It is the share of the change that rounding removes or drowns.
  std::optional<double> change_lost;
};

/// Reads a few rows at a time.
WeightDrift compare_weights(const models::StoredModel& trained,
                            const models::StoredModel& exported);

/// Means over the tokens of some rows.
struct OutputDrift {
  double divergence = 0;  // Kullback-Leibler, in nats
  double same_best = 0;   // the share with the same likeliest token
  double largest_logit_gap = 0;
  double perplexity = 0;
};

/// Keeps a model's predictions, so that only one model need be in memory at a time.
class Probe {
 public:
  /// An adapter is not folded in here, so that folding is put to the test too.
  Probe(const models::StoredModel& trained, std::vector<generate::Tokens> rows,
        const models::LoadOptions& load);

  [[nodiscard]] double perplexity() const { return compare(logits_).perplexity; }
  [[nodiscard]] OutputDrift compare(const models::StoredModel& other) const {
    return compare(logits_of(other));
  }

 private:
  [[nodiscard]] Tensors logits_of(const models::StoredModel& model) const;
  [[nodiscard]] OutputDrift compare(const Tensors& logits) const;

  std::vector<generate::Tokens> rows_;
  models::LoadOptions load_;
  Tensors logits_;
};

}  // namespace burnish::weights
