#pragma once

#include "burnish/data/dataset.h"
#include "burnish/data/prompts.h"
#include "burnish/models/model.h"
#include "burnish/plan/search.h"
#include "burnish/train/options.h"

namespace burnish::train {

/// A run that is not going to be made. Its models may be outlines.
struct Proposal {
  const models::Model* model = nullptr;
  const models::Model* teacher = nullptr;
  const models::Model* rewarder = nullptr;
  const models::Model* reference = nullptr;
  at::ScalarType type = at::kBFloat16;
  TrainOptions options;
  comm::Layout layout;
  std::string method = "sft";
  std::string method_options = "{}";  // as objectives::Method takes them
  // With neither of these, every row has `assumed_tokens`.
  const data::Dataset* dataset = nullptr;
  const data::Prompts* prompts = nullptr;
  int64_t assumed_tokens = 0;
  plan::Hardware hardware;
  double program_bytes = 0;
};

/// What a run would cost, and how it could cost less.
struct Forecast {
  plan::Hardware hardware;
  double parameters = 0;
  double trained = 0;
  std::optional<double> limit_bytes;
  std::optional<int64_t> steps;  // unknown with neither data nor max_steps
  int64_t rows_a_step = 0;       // as a batch size counts them
  int64_t batches_a_step = 0;
  double tokens_a_step = 0;
  double checkpoint_bytes = 0;
  double model_bytes = 0;
  plan::Estimate given;
  std::string shortage;  // if that does not fit
  std::vector<plan::Estimate> best;
  bool best_is_lean = false;  // since nothing else fits
  bool was_lean = false;      // the given memory_mode
  optim::OptimizerOptions optimizer;
  std::vector<std::string> assumptions;

  static Forecast of(const Proposal& proposal);

  /// The options that bring about one of the estimates.
  [[nodiscard]] std::vector<std::string> flags_for(const plan::Estimate& estimate, bool lean) const;
  [[nodiscard]] Json json() const;
  [[nodiscard]] std::string text() const;
};

}  // namespace burnish::train
