#pragma once

#include <functional>
#include <string>

#include "burnish/models/model.h"
#include "burnish/objectives/objective.h"
#include "burnish/train/checkpoint/checkpoint.h"
#include "burnish/train/checkpoint/output_dir.h"
#include "burnish/train/memory_plan.h"
#include "burnish/train/options.h"

namespace burnish::train {

struct StepReport {
  int64_t step = 0;
  int64_t total_steps = 0;
  double loss = 0;
  int64_t tokens = 0;
  double seconds = 0;
  int64_t peak_memory_bytes = 0;
  double saving_seconds = 0;  // that the run has so far stood still for checkpoints
  double epoch = 0;
};

/// What a run is to do before its next update.
struct TrainerControl {
  bool should_log = false;
  bool should_evaluate = false;
  bool should_save = false;
  bool should_training_stop = false;  // early, with a final model
};

/// kSettled comes once an update's duties are done, and may set new ones, once. kBeginning comes
/// before a step's forward pass, and sets none.
enum class TrainerEvent : uint8_t { kStepEnd, kLog, kEvaluate, kSave, kStepFinalized, kStepBegin };

/// Each is optional.
struct Callbacks {
  /// After each update. Returning false saves a checkpoint and stops; on a GPU that may be one
  /// update later, since the next is already under way.
  std::function<bool(const StepReport&)> on_step;
  /// With each line of metrics.jsonl.
  std::function<void(const objectives::Metrics&)> on_log;
  Notify on_notice;
  /// With what the user should check. Without it, that goes to `on_notice`.
  Notify on_warning;
  /// Asked during long work before the first update. True ends the run with a RunError.
  std::function<bool()> wants_stop;
  /// Once any checkpoint has been read.
  std::function<void(const TrainerState&)> on_start;
  /// May change what is still to be done for this step. A GPU then waits for it after each update.
  std::function<void(TrainerEvent, const TrainerState&, TrainerControl&)> on_event;
  /// Once a checkpoint is whole. The run then waits for each.
  std::function<void(const store::Path&)> on_save;
};

struct TrainResult {
  int64_t steps = 0;
  double mean_loss = 0;
  double seconds = 0;
  int64_t tokens = 0;
  bool finished = false;  // and then the final model is in output_dir
  std::optional<BestCheckpoint> best;
};

/// The one training loop. The model and the objectives must outlive it.
class Trainer {
 public:
  /// Checks the run and plans its memory. `files` go beside every saved model.
  Trainer(models::Model& model, objectives::Objective& objective, objectives::Objective* evaluation,
          TrainOptions options, store::Files files = {});

  [[nodiscard]] int64_t total_steps() const { return total_steps_; }
  [[nodiscard]] double epochs_after(int64_t steps) const { return sampler_.epochs_after(steps); }
  [[nodiscard]] const MemoryPlan& plan() const { return plan_; }

  TrainResult train(const Callbacks& callbacks = {});

 private:
  class Loop;

  [[nodiscard]] RunSignature signature() const;
  void make_plan();

  models::Model& model_;
  objectives::Objective& objective_;
  objectives::Objective* evaluation_;
  TrainOptions options_;
  MoeBalancer balancing_;
  store::Files files_;
  plan::Workload workload_;
  data::SamplerOptions sampler_options_;
  data::Sampler sampler_;
  int64_t total_steps_;
  optim::LrSchedule schedule_;
  MemoryPlan plan_;
  int64_t spare_bytes_ = 0;  // of the host's memory, for saving
};

int64_t count_steps(const TrainOptions& options, const data::Sampler& sampler);

/// The seed of an update's dropout. `update` counts from 0.
uint64_t step_dropout_seed(uint64_t seed, int64_t update);

}  // namespace burnish::train
