#pragma once

#include <exception>
#include <optional>

#include "burnish/train/engine.h"
#include "burnish/train/image_prefetcher.h"
#include "burnish/train/monitor/metrics_log.h"
#include "burnish/train/monitor/step_monitor.h"
#include "burnish/train/stopwatch.h"
#include "burnish/train/trainer.h"

namespace burnish::train {

/// One call of Trainer::train. It feeds a TrainingEngine, and decides when to log, evaluate, save
/// and stop.
class Trainer::Loop {
 public:
  Loop(Trainer& trainer, const Callbacks& callbacks);
  TrainResult run();

 private:
  /// A step that the device may still be running.
  struct QueuedStep {
    ops::DeviceTimer timer;
    objectives::PendingResult result;
    TrainingEngine::PendingStep optimizer_step;
    comm::WaitTimes waits;
    ops::PhaseTimes phases;
  };

  [[nodiscard]] at::Device device() const { return backbone_.device(); }
  [[nodiscard]] double epoch() const { return trainer_.sampler_.epochs_after(state_.step); }
  [[nodiscard]] objectives::ExecutionOptions evaluation_execution() const;
  [[nodiscard]] bool due(const StepInterval& interval, int64_t step) const;
  [[nodiscard]] bool due_or_last(const StepInterval& interval, int64_t step) const;
  [[nodiscard]] bool may_run_ahead(int64_t step) const;

  std::optional<ResumePoint> prepare();
  [[nodiscard]] EngineSetup engine_setup() const;
  void check_disk(int64_t steps_done) const;

  bool advance();
  std::optional<QueuedStep> queue_step(int64_t steps_done);
  StepReport complete_step(const QueuedStep& step);
  bool sync_ranks(bool should_continue);
  [[nodiscard]] TrainerControl control_after(int64_t step) const;
  void fire_event(TrainerEvent event);
  void finalize_step();
  void evaluate_and_save(bool should_continue);

  void save(CheckpointSaver::Kind kind);
  void save_final_model();
  void wait_for_save_or_warn();
  void save_after_failure();
  [[noreturn]] void save_and_rethrow();

  void log(Metrics line);
  void log_training();
  Metrics evaluate();
  bool update_best(const Metrics& evaluation);

  Trainer& trainer_;
  const TrainOptions& options_;
  const Callbacks& callbacks_;
  const nn::Backbone& backbone_;
  const comm::Mesh& mesh_;
  bool has_on_event_;  // on any rank
  bool has_on_save_;   // likewise
  Notifier notifier_;
  RunSignature signature_;
  ImagePrefetcher image_prefetcher_;
  std::optional<ResumePoint> resume_point_;
  TrainingEngine engine_;
  TrainerState& state_;
  CheckpointSaver& saver_;
  std::optional<MetricsLog> log_;  // on rank 0
  StepMonitor monitor_;
  TrainerControl control_;
  std::optional<BestCheckpoint> previous_best_;
  Stopwatch since_save_;
  bool save_is_overdue_ = false;  // by save_minutes
  int64_t peak_bytes_ = 0;        // the maximum over the ranks
  std::exception_ptr failure_;
  double grad_norm_ = 0;
  int64_t timed_tokens_ = 0;  // since the last log line
  double timed_seconds_ = 0;
};

}  // namespace burnish::train
