#include "burnish/train/loop.h"

#include <algorithm>
#include <cmath>

#include "burnish/core/error.h"
#include "burnish/train/checkpoint/disk_space.h"
#include "burnish/train/rank_checks.h"

namespace burnish::train {
namespace {

std::string name_some(std::span<const std::string> places) {
  constexpr size_t kNamed = 16;
  const auto named = joined(places.first(std::min(kNamed, places.size())), "; ");
  return places.size() > kNamed ? formatted("{}; and {} more", named, places.size() - kNamed)
                                : named;
}

bool is_finite(const Tensor& value) { return std::isfinite(value.item<double>()); }

Notifier notices_of(const Callbacks& callbacks) {
  const Notify note = callbacks.on_notice ? callbacks.on_notice : [](const std::string&) {};
  return {note, callbacks.on_warning ? callbacks.on_warning : note};
}

}  // namespace

Trainer::Loop::Loop(Trainer& trainer, const Callbacks& callbacks)
    : trainer_(trainer),
      options_(trainer.options_),
      callbacks_(callbacks),
      mesh_(trainer.model_.decoder().mesh()),
      steers_(mesh_.world.host_any("looking for callbacks", static_cast<bool>(callbacks.on_event))),
      waits_for_saves_(
          mesh_.world.host_any("looking for callbacks", static_cast<bool>(callbacks.on_save))),
      notices_(notices_of(callbacks)),
      identity_(trainer.signature()),
      viewing_(trainer.model_.decoder(), options_,
               trainer.total_steps_ > trainer.sampler_.steps_per_epoch() ||
                   trainer.evaluation_ != nullptr),
      start_(prepare()),
      optimizer_(trainer.model_.decoder().parameters(), options_.optimizer),
      parts_{trainer.model_,
             optimizer_,
             trainer.objective_,
             options_,
             identity_,
             trainer.files_,
             formatted("{:016x}",
                       trainer.evaluation_ != nullptr ? trainer.evaluation_->fingerprint() : 0)},
      progress_(resume()),
      saver_(parts_, progress_.step, trainer.spare_bytes_, notices_),
      vigil_(mesh_, notices_.warn, StepMonitor::reader_for(device())) {
  // The optimizer's files have taken their room by now.
  if (options_.optimizer.offload.target == optim::Offload::kDisk) check_disk(progress_.step);
  if (mesh_.is_rank_zero())
    log_.emplace(options_.output_dir, options_.resumes_in_place() ? progress_.step : 0);
}

TrainResult Trainer::Loop::to_end() {
  const Stopwatch watch;
  if (callbacks_.on_start) callbacks_.on_start(progress_);
  if (options_.eval_on_start && progress_.step == 0) evaluate();
  bool go_on = true;
  try {
    while (go_on && !duties_.should_training_stop && progress_.step < trainer_.total_steps_)
      go_on = advance();
  } catch (...) {
    finish_saving();
    throw;
  }
  const bool finished = duties_.should_training_stop || progress_.step >= trainer_.total_steps_;
  mesh_.comm_stream().synchronize();
  if (finished) {
    if (const std::string cause = trainer_.objective_.no_gradient_reason(); !cause.empty()) {
      finish_saving();
      const char* again = saver_.saved_step() > 0
                              ? " Then start again with overwrite_output_dir, since the "
                                "checkpoints have learnt nothing either."
                              : "";
      throw RunError(
          formatted("No step had a gradient, so no model was saved. {}{}", cause, again));
    }
    save_final_model();
  }
  return {progress_.step,  progress_.loss_sum / static_cast<double>(progress_.step),
          watch.seconds(), progress_.tokens,
          finished,        progress_.best};
}

/// Returns the checkpoint to resume from, which is checked before the objectives' long work.
std::optional<ResumePoint> Trainer::Loop::prepare() {
  require_same_signature(mesh_, identity_);
  const std::string found = mesh_.world.run_on_all_ranks("looking for a checkpoint", [&] {
    return mesh_.is_rank_zero() ? find_resume_checkpoint(options_, notices_).value_or("").string()
                                : "";
  })[0];
  std::optional<ResumePoint> start;
  if (!found.empty()) {
    start = check_checkpoint(found, identity_, trainer_.model_, options_, notices_.warn);
    require(start->has_same_data || start->step < trainer_.total_steps_,
            "{} is at step {}, and the run has {} steps, so nothing would be trained on the new "
            "data. Raise max_steps or num_train_epochs, or pass the checkpoint as the model to "
            "start a new run from its weights.",
            found, start->step, trainer_.total_steps_);
  }
  check_disk(start ? start->step : 0);
  if (options_.fp8.active() &&
      !ops::has_fp8_gemm(device(), trainer_.model_.decoder().dtype(), options_.fp8)) {
    notices_.note(
        "FP8 is emulated here: the rounding is the same, but steps are slower than without it.");
  }
  if (options_.optimizer.offload.target == optim::Offload::kHost && device().is_cpu())
    notices_.note(
        "No effect from offload_optimizer cpu, since the model is there too. disk would save "
        "memory.");
  trainer_.balancing_.warn_if_inherited(notices_.warn);
  objectives::RunPlan agenda{.execution = evaluation_execution(),
                             .folder = options_.output_dir,
                             .notify = notices_.note,
                             .wants_stop = callbacks_.wants_stop};
  if (trainer_.evaluation_ != nullptr) trainer_.evaluation_->prepare(agenda);
  agenda.execution = trainer_.plan_.execution;
  agenda.total_steps = trainer_.total_steps_;
  agenda.indices_at = [&](int64_t update) { return trainer_.sampler_.indices(update); };
  trainer_.objective_.prepare(agenda);
  return start;
}

void Trainer::Loop::check_disk(int64_t steps_done) const {
  mesh_.world.run_on_rank_zero("checking the disk's space", [&] {
    require_disk_space(options_, trainer_.model_, trainer_.files_,
                       {steps_done, trainer_.total_steps_, trainer_.sampler_.steps_per_epoch()});
  });
}

TrainerState Trainer::Loop::resume() {
  TrainerState progress =
      start_ ? load_checkpoint(start_->folder, start_->has_same_data, parts_, notices_)
             : TrainerState{};
  if (trainer_.model_.decoder().dtype() != at::kHalf) {
    progress.loss_scale.reset();
  } else if (!progress.loss_scale || progress.loss_scale->value > options_.loss_scale.max_scale) {
    progress.loss_scale = {options_.loss_scale.initial};
  }
  return progress;
}

/// Evaluation tells of the model as it will be served, which is without FP8.
objectives::ExecutionOptions Trainer::Loop::evaluation_execution() const {
  return {trainer_.plan_.execution.micro_batch_tokens};
}

bool Trainer::Loop::due(const StepInterval& cadence, int64_t step) const {
  return cadence.is_due(step, trainer_.total_steps_,
                        step % trainer_.sampler_.steps_per_epoch() == 0);
}

bool Trainer::Loop::due_or_last(const StepInterval& cadence, int64_t step) const {
  return due(cadence, step) ||
         (step == trainer_.total_steps_ && cadence.strategy != StepInterval::kNever);
}

/// Settles what depends on a rank's own clock, signals or disk.
bool Trainer::Loop::agree_to_go_on(bool go_on) {
  enum Fact : uint8_t { kStops, kOverdue, kWriting, kPeakBytes };
  const bool overdue =
      options_.save_minutes > 0 && since_save_.seconds() >= 60 * options_.save_minutes;
  std::vector<int64_t> most{go_on ? 0 : 1, overdue ? 1 : 0, saver_.is_writing() ? 1 : 0,
                            ops::peak_memory_bytes(device())};
  const std::string purpose = formatted("ending update {}", progress_.step);
  for (const auto& theirs : mesh_.world.all_gather_object(purpose, most))
    std::ranges::transform(most, theirs, most.begin(), std::ranges::max);
  save_is_overdue_ = most[kOverdue] != 0;
  peak_bytes_ = most[kPeakBytes];
  if (!mesh_.is_single_process() && most[kWriting] == 0) saver_.wait();
  return most[kStops] == 0;
}

/// Whether the next update may start before this one's results are read. A GPU then always has
/// work queued while the host prepares and sends the next batches.
bool Trainer::Loop::may_run_ahead(int64_t step) const {
  return ops::is_gpu(device()) && step < trainer_.total_steps_ && !progress_.loss_scale &&
         !steers_ && !due(options_.eval_interval, step) && !due(options_.save_interval, step) &&
         !save_is_overdue_ && !trainer_.objective_.changes_state_after(step);
}

/// Updates up to the next point at which the weights are needed, and does what is due there.
/// Returns whether to go on.
bool Trainer::Loop::advance() {
  steer(TrainerEvent::kStepBegin);
  bool go_on = true;
  for (std::optional<Update> oldest = start(progress_.step); oldest;) {
    const int64_t step = progress_.step + 1;
    auto next = go_on && may_run_ahead(step) ? start(step) : std::nullopt;
    const StepReport report = finish(*oldest);
    if (callbacks_.on_step && !callbacks_.on_step(report)) go_on = false;
    go_on = agree_to_go_on(go_on);
    duties_ = duties_after(step);
    steer(TrainerEvent::kStepEnd);
    if (duties_.should_log) {
      log_training();
      steer(TrainerEvent::kLog);
    }
    oldest = std::move(next);
  }
  if (failure_) give_up();
  try {
    evaluate_and_save(go_on);
    if (steers_) settle();
  } catch (...) {
    if (!mesh_.is_single_process()) throw;
    failure_ = std::current_exception();
    give_up();
  }
  return go_on;
}

TrainerControl Trainer::Loop::duties_after(int64_t step) const {
  const double elapsed =
      options_.eval_interval.strategy == StepInterval::kEpoch ? epoch() : static_cast<double>(step);
  return {.should_log =
              due(options_.logging_interval, step) || (step == 1 && options_.logging_first_step),
          .should_evaluate =
              due_or_last(options_.eval_interval, step) && elapsed >= options_.eval_delay,
          .should_save = due_or_last(options_.save_interval, step)};
}

void Trainer::Loop::steer(TrainerEvent moment) {
  if (callbacks_.on_event) callbacks_.on_event(moment, progress_, duties_);
  if (!steers_) return;
  // What any rank's callback asks for is done by all.
  for (const auto& theirs :
       mesh_.world.all_gather_object("running callbacks", std::vector{duties_})) {
    for (bool TrainerControl::* duty :
         {&TrainerControl::should_log, &TrainerControl::should_evaluate,
          &TrainerControl::should_save, &TrainerControl::should_training_stop})
      duties_.*duty = duties_.*duty || theirs.at(0).*duty;
  }
}

void Trainer::Loop::settle() {
  duties_ = {.should_training_stop = duties_.should_training_stop};
  steer(TrainerEvent::kStepFinalized);
  if (duties_.should_log && timed_seconds_ > 0) {
    log_training();
    steer(TrainerEvent::kLog);
  }
  duties_.should_save = duties_.should_save && progress_.step > saver_.saved_step();
  evaluate_and_save(true);
}

void Trainer::Loop::evaluate_and_save(bool go_on) {
  bool is_best = false;
  if (duties_.should_evaluate) {
    require(trainer_.evaluation_ != nullptr,
            "A callback asked for an evaluation, but there is no evaluation data. Give some.");
    is_best = improves(evaluate());
    const int64_t patience = options_.early_stopping_patience;
    if (patience > 0 && progress_.stale_evaluations >= patience &&
        progress_.step < trainer_.total_steps_) {
      notices_.note(formatted("Stopping early, since {} has not improved in {} evaluations.",
                              options_.best_metric->metric, patience));
      duties_.should_training_stop = true;
    }
    steer(TrainerEvent::kEvaluate);
  }
  if (go_on && !is_best && !duties_.should_save && !save_is_overdue_) return;
  save(go_on ? CheckpointSaver::kRegular : CheckpointSaver::kResumable);
  if (!waits_for_saves_) return;
  saver_.wait();
  if (callbacks_.on_save) callbacks_.on_save(checkpoint_path(options_.output_dir, progress_.step));
  steer(TrainerEvent::kSave);
}

/// Queues the update that follows `done` others. If its passes fail, the weights are still those
/// of the update before, and `failure_` says why.
std::optional<Trainer::Loop::Update> Trainer::Loop::start(int64_t done) {
  ops::DeviceTimer timer(device());
  const ops::ProfilerRange span("update", done + 1);
  // Those between updates are no update's.
  comm::WaitTimes::take();
  ops::PhaseTimes::take();
  if (trainer_.objective_.max_patches() > 0) {
    for (int64_t next = done; next < std::min(done + 2, trainer_.total_steps_); ++next)
      trainer_.objective_.prefetch_images(trainer_.sampler_.indices(next),
                                          trainer_.plan_.execution);
  }
  objectives::StepInput update{done, trainer_.sampler_.indices(done),
                               step_dropout_seed(options_.seed, done)};
  objectives::ExecutionOptions execution = trainer_.plan_.execution;
  for (auto& scale = progress_.loss_scale;; update.is_retry = true) {
    if (scale) execution.loss_scale = scale->value;
    trainer_.model_.decoder().parameters().reseed(update.dropout_seed);
    objectives::PendingResult passes;
    try {
      passes = trainer_.balancing_.forward_backward(trainer_.objective_, update, execution);
      const Stopwatch waiting;
      saver_.release();
      saving_seconds_ += waiting.seconds();
    } catch (...) {
      // A rank that fails by itself cannot have the others save with it.
      if (!mesh_.is_single_process()) throw;
      failure_ = std::current_exception();
      return std::nullopt;
    }
    const Tensor norm = [&] {
      const ops::PhaseTimer phase(ops::Phase::kOptimizer, device());
      return optimizer_.step(done + 1, trainer_.schedule_(done), passes.non_finite,
                             execution.loss_scale);
    }();
    // An update that overflows is made again, so that no row is lost and no step skipped.
    if (scale && !is_finite(norm) &&
        !mesh_.world.host_any("checking an overflow", !is_finite(passes.non_finite)) &&
        scale->back_off(options_.loss_scale)) {
      optimizer_.discard_step();
      continue;
    }
    const ops::AsyncHostCopy grad_norm(norm);
    trainer_.balancing_.after_step(norm);
    timer.stop();
    return Update{timer, std::move(passes), grad_norm, comm::WaitTimes::take(),
                  ops::PhaseTimes::take()};
  }
}

StepReport Trainer::Loop::finish(const Update& update) {
  objectives::StepResult outcome = update.passes.get();
  grad_norm_ = update.grad_norm.get().item<double>();
  if (!std::isfinite(grad_norm_) || !std::isfinite(outcome.loss())) {
    failure_ = std::make_exception_ptr(RunError(formatted(
        "Step {} gave a non-finite gradient or loss (loss {:.4g}, gradient norm {:.4g}), so the "
        "run stopped before the update. Its rows: {}. Check them, {}or lower learning_rate. Saved "
        "checkpoints are untouched.",
        progress_.step + 1, std::abs(outcome.loss()), std::abs(grad_norm_),
        name_some(outcome.suspect_rows), progress_.loss_scale ? "use bf16 for its range, " : "")));
    give_up();
  }

  if (progress_.loss_scale) {
    outcome.metrics.emplace_back("loss_scale", progress_.loss_scale->value);
    progress_.loss_scale->record_step(options_.loss_scale);
  }
  trainer_.objective_.after_step(++progress_.step);
  progress_.tokens += outcome.tokens;
  progress_.loss_sum += outcome.loss();
  const double seconds = update.timer.seconds();
  progress_.unlogged.add(outcome.metrics);
  progress_.unlogged.add(vigil_.after_step(seconds, update.waits, update.phases));
  const int64_t worked = outcome.tokens > 0 ? outcome.tokens : outcome.reused_tokens;
  timed_tokens_ += worked;
  timed_seconds_ += seconds;
  return {progress_.step,  trainer_.total_steps_,
          outcome.loss(),  worked,
          seconds,         ops::peak_memory_bytes(device()),
          saving_seconds_, epoch()};
}

void Trainer::Loop::write(Metrics line) {
  line.emplace(line.begin(), "step", progress_.step);
  line.emplace_back("epoch", epoch());
  if (log_) log_->write(line);
  if (callbacks_.on_log) callbacks_.on_log(line);
}

void Trainer::Loop::log_training() {
  Metrics line = std::exchange(progress_.unlogged, {}).means();
  line.emplace_back("grad_norm", grad_norm_);
  line.emplace_back("learning_rate", trainer_.schedule_(progress_.step - 1));
  line.emplace_back("num_tokens", progress_.tokens);
  line.emplace_back("tokens_per_second", static_cast<double>(std::exchange(timed_tokens_, 0)) /
                                             std::exchange(timed_seconds_, 0));
  line.emplace_back("peak_memory_bytes", peak_bytes_);
  write(std::move(line));
}

Metrics Trainer::Loop::evaluate() {
  const Stopwatch watch;
  Metrics line = trainer_.evaluation_->evaluate(evaluation_execution(), progress_.step).metrics;
  line.emplace_back("num_tokens", progress_.tokens);
  line.emplace_back("runtime", watch.seconds());
  for (auto& [name, value] : line) name.insert(0, "eval_");
  write(line);
  return line;
}

/// Notes an evaluation that is the best so far, whose checkpoint must then be saved.
bool Trainer::Loop::improves(const Metrics& evaluation) {
  if (!options_.best_metric) return false;
  const auto found =
      std::ranges::find(evaluation, options_.best_metric->metric, &Metrics::value_type::first);
  if (found == evaluation.end()) {
    std::vector<std::string> names;
    for (const auto& [name, value] : evaluation) names.push_back(name);
    reject("metric_for_best_model is {}, which evaluation does not give. Use one of: {}.",
           options_.best_metric->metric, joined(names));
  }
  const double value = found->second;
  const double sign = options_.best_metric->greater_is_better ? 1 : -1;
  const double gain = !std::isfinite(value) ? 0
                      : progress_.best      ? sign * (value - progress_.best->value)
                                            : INFINITY;
  progress_.stale_evaluations =
      gain > options_.early_stopping_threshold ? 0 : progress_.stale_evaluations + 1;
  if (gain <= 0) return false;
  former_best_ = progress_.best;
  progress_.best = {progress_.step, value, checkpoint_path(options_.output_dir, progress_.step)};
  return true;
}

}  // namespace burnish::train
