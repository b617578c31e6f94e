#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "burnish/data/sampler.h"
#include "burnish/ops/cross_entropy.h"
#include "burnish/optim/adamw.h"
#include "burnish/optim/schedule.h"
#include "burnish/store/files.h"

namespace burnish::train {

/// When something is done during a run.
struct Cadence {
  enum Unit : uint8_t { kNever, kSteps, kEpoch };
  Unit unit = kNever;
  double steps = 0;  // below 1, a share of all steps

  [[nodiscard]] bool due(int64_t step, int64_t total_steps, bool ends_epoch) const;
};

/// The defaults are TRL's.
struct TrainOptions {
  store::Path output_dir;
  bool overwrite_output_dir = false;
  /// A checkpoint's folder, or "true" for the newest whole one under `output_dir`.
  std::optional<std::string> resume_from_checkpoint;

  data::SamplerOptions sampler{.seed = 42};
  double num_train_epochs = 3;
  int64_t max_steps = -1;  // if positive, in place of the epochs
  uint64_t seed = 42;      // of dropout
  ops::CrossEntropyOptions loss;
  optim::ScheduleOptions schedule;
  optim::AdamWOptions adamw;

  Cadence logging{Cadence::kSteps, 10};
  bool logging_first_step = false;
  Cadence evaluation;
  double eval_delay = 0;
  bool eval_on_start = false;
  Cadence saving{Cadence::kSteps, 500};
  int64_t save_total_limit = 0;  // 0 keeps all
  bool save_only_model = false;
  at::ScalarType save_type = at::kFloat;  // of the final model

  std::optional<bool> gradient_checkpointing;  // unset: only when memory is short
  int64_t micro_batch_tokens = 0;              // 0: chosen for the machine

  /// From transformers' option names. Refuses an unknown one, and a value out of range.
  static TrainOptions from_json(const std::string& text);
};

}  // namespace burnish::train
