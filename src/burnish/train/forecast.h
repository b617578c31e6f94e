#pragma once

#include "burnish/data/dataset.h"
#include "burnish/data/prompt_dataset.h"
#include "burnish/models/model.h"
#include "burnish/plan/search.h"
#include "burnish/train/options.h"

namespace burnish::train {

/// A run that is not going to be made. Its models may be outlines.
struct ForecastRequest {
  const models::Model* model = nullptr;
  const models::Model* teacher = nullptr;
  const models::Model* reward_model = nullptr;
  const models::Model* reference = nullptr;
  at::ScalarType dtype = at::kBFloat16;
  TrainOptions options;
  comm::ParallelDims layout;
  std::string method = "sft";
  std::string method_options = "{}";  // as objectives::Method takes them
  // With neither of these, every row has `assumed_tokens`.
  const data::Dataset* dataset = nullptr;
  const data::PromptDataset* prompts = nullptr;
  int64_t assumed_tokens = 0;
  plan::Hardware hardware;
  double program_bytes = 0;
};

/// What a run would cost, and how it could cost less.
struct Forecast {
  plan::Hardware hardware;
  double parameters = 0;
  double trainable = 0;
  std::optional<double> limit_bytes;
  std::optional<int64_t> steps;  // unknown with neither data nor max_steps
  int64_t rows_per_step = 0;     // as a batch size counts them
  int64_t accumulation_steps = 0;
  double tokens_per_step = 0;
  double checkpoint_bytes = 0;
  double model_bytes = 0;
  plan::Estimate given;
  std::string out_of_memory;  // if that does not fit
  std::vector<plan::Estimate> best;
  bool best_is_lean = false;  // since nothing else fits
  bool was_lean = false;      // the given memory_mode
  optim::OptimizerOptions optimizer;
  std::vector<std::string> assumptions;

  static Forecast of(const ForecastRequest& proposal);

  /// The options that bring about one of the estimates.
  [[nodiscard]] std::vector<std::string> flags_for(const plan::Estimate& estimate, bool lean) const;
  [[nodiscard]] Json json() const;
  [[nodiscard]] std::string text() const;
};

}  // namespace burnish::train
