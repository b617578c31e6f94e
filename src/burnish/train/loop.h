#pragma once

#include <chrono>
#include <exception>
#include <optional>

#include "burnish/ops/runtime/device.h"
#include "burnish/train/checkpoint/compatibility.h"
#include "burnish/train/checkpoint/saver.h"
#include "burnish/train/image_prefetcher.h"
#include "burnish/train/monitor/metrics_log.h"
#include "burnish/train/monitor/step_monitor.h"
#include "burnish/train/trainer.h"

namespace burnish::train {

class Stopwatch {
 public:
  [[nodiscard]] double seconds() const {
    return std::chrono::duration<double>(Clock::now() - start_).count();
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

/// The loop itself, with what exists only while it runs: the optimizer, the log and the progress.
class Trainer::Loop {
 public:
  Loop(Trainer& trainer, const Callbacks& callbacks);
  TrainResult to_end();

 private:
  /// An update that the device may still be working on.
  struct Update {
    ops::DeviceTimer timer;
    objectives::PendingResult passes;
    ops::AsyncHostCopy grad_norm;
    comm::WaitTimes waits;
    ops::PhaseTimes phases;
  };

  [[nodiscard]] at::Device device() const { return trainer_.model_.decoder().device(); }
  [[nodiscard]] double epoch() const { return trainer_.sampler_.epochs_after(progress_.step); }
  [[nodiscard]] objectives::ExecutionOptions evaluation_execution() const;
  [[nodiscard]] bool due(const StepInterval& cadence, int64_t step) const;
  [[nodiscard]] bool due_or_last(const StepInterval& cadence, int64_t step) const;
  [[nodiscard]] bool may_run_ahead(int64_t step) const;

  std::optional<ResumePoint> prepare();
  void check_disk(int64_t steps_done) const;
  TrainerState resume();
  bool advance();
  bool agree_to_go_on(bool go_on);
  [[nodiscard]] TrainerControl duties_after(int64_t step) const;
  void steer(TrainerEvent moment);
  void settle();
  void evaluate_and_save(bool go_on);
  void finish_saving();
  std::optional<Update> start(int64_t done);
  StepReport finish(const Update& update);
  [[noreturn]] void give_up();
  void save_after_failure();
  void save(CheckpointSaver::Kind kind);
  void save_final_model();

  void write(Metrics line);
  void log_training();
  Metrics evaluate();
  bool improves(const Metrics& evaluation);

  Trainer& trainer_;
  const TrainOptions& options_;
  const Callbacks& callbacks_;
  const comm::Mesh& mesh_;
  // Whether any rank has such a callback.
  bool steers_;
  bool waits_for_saves_;
  Notifier notices_;
  RunSignature identity_;
  ImagePrefetcher viewing_;
  std::optional<ResumePoint> start_;
  optim::Optimizer optimizer_;
  CheckpointSources parts_;
  TrainerState progress_;
  std::optional<MetricsLog> log_;  // on the first rank
  CheckpointSaver saver_;
  StepMonitor vigil_;
  TrainerControl duties_;
  std::optional<BestCheckpoint> former_best_;
  Stopwatch since_save_;
  bool save_is_overdue_ = false;
  int64_t peak_bytes_ = 0;  // on the rank that has most
  double saving_seconds_ = 0;
  std::exception_ptr failure_;
  double grad_norm_ = 0;
  int64_t timed_tokens_ = 0;  // since the last line of the log
  double timed_seconds_ = 0;
};

}  // namespace burnish::train
