// When the loop saves: on schedule, at the end, and after a failure.

#include "burnish/core/error.h"
#include "burnish/train/loop.h"

namespace burnish::train {

/// For a run that has already failed, so that a failed write does not hide the first error.
void Trainer::Loop::wait_for_save_or_warn() {
  try {
    saver_.wait();
  } catch (const std::exception& error) {
    notifier_.warn(error.what());
  }
}

/// Saves the progress made before `failure_`, and rethrows it.
void Trainer::Loop::save_and_rethrow() {
  wait_for_save_or_warn();
  // If the best checkpoint's write failed and the weights have moved on, it is lost.
  if (auto& best = state_.best; best && best->step < state_.step && !is_saved(*best))
    best = previous_best_;
  save_after_failure();
  std::rethrow_exception(failure_);
}

void Trainer::Loop::save_after_failure() {
  if (state_.step <= saver_.saved_step()) return;
  try {
    save(CheckpointSaver::kEmergency);
    notifier_.note(formatted("The run failed after step {}, and saved a checkpoint to resume from.",
                             state_.step));
  } catch (const std::exception& error) {
    notifier_.warn(formatted("The run failed, and so did saving a checkpoint: {}", error.what()));
  }
}

void Trainer::Loop::save(CheckpointSaver::Kind kind) {
  engine_.save_state(kind);
  since_save_ = {};
  save_is_overdue_ = false;
}

void Trainer::Loop::save_final_model() {
  std::exception_ptr deferred_error;
  try {
    saver_.wait();
  } catch (const std::exception& error) {
    // The final model is a third of a checkpoint's size, and may still fit on the disk.
    deferred_error =
        std::make_exception_ptr(RunError(formatted("{} The final model was saved.", error.what())));
  }
  bool has_last_weights = true;
  if (auto& best = state_.best;
      best && options_.load_best_model_at_end && best->step != state_.step) {
    try {
      mesh_.world.run_on_rank_zero("checking the best checkpoint", [&] {
        verify_checkpoint(best->folder, true);
        require(is_saved(*best), "{} has been replaced.", best->folder.string());
      });
      has_last_weights = false;
      trainer_.model_->restore(best->folder);
      notifier_.note(formatted("The final model is that of step {}, where {} was {:.6g}.",
                               best->step, options_.best_metric->metric, best->value));
    } catch (const InputError& error) {
      deferred_error = std::make_exception_ptr(RunError(formatted(
          "The last weights were saved as the final model, since the best could not be loaded. {}",
          error.what())));
    }
  }
  try {
    saver_.clear_final_model_path();
    trainer_.model_->save(options_.output_dir, options_.save_dtype, trainer_.files_,
                          options_.max_shard_bytes);
  } catch (const InputError&) {
    // Weights overflow the saved dtype. All ranks know, and an fp32 checkpoint can still hold them.
    if (has_last_weights) save_after_failure();
    throw;
  } catch (...) {
    // Saving is a collective, which the other ranks would not join.
    if (has_last_weights && mesh_.is_single_process()) save_after_failure();
    throw;
  }
  saver_.on_final_model();
  if (deferred_error) std::rethrow_exception(deferred_error);
}

}  // namespace burnish::train
