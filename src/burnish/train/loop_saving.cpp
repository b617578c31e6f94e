// When a run saves: on schedule, at its end, and after a failure.

#include "burnish/core/error.h"
#include "burnish/train/loop.h"

namespace burnish::train {

/// For a run that has failed already, to which a failed write is no more than a notice.
void Trainer::Loop::finish_saving() {
  try {
    saver_.wait();
  } catch (const std::exception& error) {
    notices_.warn(error.what());
  }
}

/// Saves what has been learnt before a failure, and passes the failure on.
void Trainer::Loop::give_up() {
  finish_saving();
  // A best whose write failed is past saving, unless the weights are still its own.
  if (auto& best = progress_.best; best && best->step < progress_.step && !is_saved(*best))
    best = former_best_;
  save_after_failure();
  std::rethrow_exception(failure_);
}

void Trainer::Loop::save_after_failure() {
  if (progress_.step <= saver_.saved_step()) return;
  try {
    save(CheckpointSaver::kEmergency);
    notices_.note(formatted("The run failed after step {}, and saved a checkpoint to resume from.",
                            progress_.step));
  } catch (const std::exception& error) {
    notices_.warn(formatted("The run failed, and so did saving a checkpoint: {}", error.what()));
  }
}

void Trainer::Loop::save(CheckpointSaver::Kind kind) {
  const Stopwatch waiting;
  saver_.start(progress_, kind);
  saving_seconds_ += waiting.seconds();
  since_save_ = {};
  save_is_overdue_ = false;
}

void Trainer::Loop::save_final_model() {
  std::exception_ptr unsaved;
  try {
    saver_.wait();
  } catch (const std::exception& error) {
    // The model is a third of a checkpoint, and may yet fit.
    unsaved =
        std::make_exception_ptr(RunError(formatted("{} The final model was saved.", error.what())));
  }
  bool has_last_weights = true;
  if (auto& best = progress_.best;
      best && options_.load_best_model_at_end && best->step != progress_.step) {
    try {
      mesh_.world.run_on_rank_zero("checking the best checkpoint", [&] {
        verify_checkpoint(best->folder, true);
        require(is_saved(*best), "{} has been replaced.", best->folder.string());
      });
      has_last_weights = false;
      trainer_.model_.restore(best->folder);
      notices_.note(formatted("The final model is that of step {}, where {} was {:.6g}.",
                              best->step, options_.best_metric->metric, best->value));
    } catch (const InputError& error) {
      unsaved = std::make_exception_ptr(RunError(formatted(
          "The last weights were saved as the final model, since the best could not be loaded. {}",
          error.what())));
    }
  }
  try {
    saver_.clear_final_model_path();
    trainer_.model_.save(options_.output_dir, options_.save_dtype, trainer_.files_,
                         options_.max_shard_bytes);
  } catch (const InputError&) {
    // All ranks learn of weights that overflow the saved type, and a checkpoint is in fp32.
    if (has_last_weights) save_after_failure();
    throw;
  } catch (...) {
    // A rank that fails by itself cannot have the others save with it.
    if (has_last_weights && mesh_.is_single_process()) save_after_failure();
    throw;
  }
  saver_.on_final_model();
  if (unsaved) std::rethrow_exception(unsaved);
}

}  // namespace burnish::train
