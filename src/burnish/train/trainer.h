#pragma once

#include <functional>
#include <memory>
#include <string>

#include "burnish/models/model.h"
#include "burnish/objectives/objective.h"
#include "burnish/train/memory_plan.h"
#include "burnish/train/notifier.h"
#include "burnish/train/options.h"
#include "burnish/train/trainable_model.h"
#include "burnish/train/trainer_state.h"

namespace burnish::train {

struct StepReport {
  int64_t step = 0;
  int64_t total_steps = 0;
  double loss = 0;
  int64_t tokens = 0;
  double seconds = 0;
  int64_t peak_memory_bytes = 0;
  double saving_seconds = 0;  // in total, for which checkpoints have blocked training
  double epoch = 0;
};

/// What the loop does before its next step, as in transformers' TrainerControl.
struct TrainerControl {
  bool should_log = false;
  bool should_evaluate = false;
  bool should_save = false;
  bool should_training_stop = false;  // ends early, and saves the final model
};

/// The points in a step at which Callbacks::on_event is called.
enum class TrainerEvent : uint8_t {
  kStepBegin,  // before the forward pass; changes to the control are ignored
  kStepEnd,
  kLog,
  kEvaluate,
  kSave,
  kStepFinalized,  // after logging, evaluating and saving; it may ask for one more round of them
};

/// All are optional.
struct Callbacks {
  /// After each step. Returning false saves a checkpoint and stops. On a GPU that may happen one
  /// step later, since the next step is already queued.
  std::function<bool(const StepReport&)> on_step;
  /// With each line of metrics.jsonl.
  std::function<void(const objectives::Metrics&)> on_log;
  Notify on_notice;
  /// Defaults to `on_notice`.
  Notify on_warning;
  /// Polled during long work before the first step. Returning true ends the run with a RunError.
  std::function<bool()> wants_stop;
  /// Before the first step, after any checkpoint has been loaded.
  std::function<void(const TrainerState&)> on_start;
  /// May change what remains to be done for this step, so the host no longer runs ahead of a GPU.
  std::function<void(TrainerEvent, const TrainerState&, TrainerControl&)> on_event;
  /// Once a checkpoint is complete on disk. Saves are then synchronous.
  std::function<void(const store::Path&)> on_save;
};

struct TrainResult {
  int64_t steps = 0;
  double mean_loss = 0;
  double seconds = 0;
  int64_t tokens = 0;
  bool finished = false;  // if so, the final model is in output_dir
  std::optional<BestCheckpoint> best;
};

/// The built-in training loop, for every method. The model and the objectives must outlive it.
class Trainer {
 public:
  /// Validates the run and plans its memory. `files` are saved beside every model.
  Trainer(models::Model& model, objectives::Objective& objective, objectives::Objective* evaluation,
          TrainOptions options, store::Files files = {});
  /// The same, for any backbone.
  Trainer(std::shared_ptr<TrainableModel> model, objectives::Objective& objective,
          objectives::Objective* evaluation, TrainOptions options, store::Files files = {});

  [[nodiscard]] int64_t total_steps() const { return total_steps_; }
  [[nodiscard]] double epochs_after(int64_t steps) const { return sampler_.epochs_after(steps); }
  [[nodiscard]] const MemoryPlan& plan() const { return plan_; }

  TrainResult train(const Callbacks& callbacks = {});

 private:
  class Loop;

  [[nodiscard]] objectives::RunSignature signature() const;
  void make_plan();

  std::shared_ptr<TrainableModel> model_;
  objectives::Objective& objective_;
  objectives::Objective* evaluation_;
  TrainOptions options_;
  store::Files files_;
  plan::Workload workload_;
  data::SamplerOptions sampler_options_;
  data::Sampler sampler_;
  int64_t total_steps_;
  optim::LrSchedule schedule_;
  MemoryPlan plan_;
  int64_t spare_bytes_ = 0;  // of host memory, for asynchronous saves
};

int64_t count_steps(const TrainOptions& options, const data::Sampler& sampler);

}  // namespace burnish::train
