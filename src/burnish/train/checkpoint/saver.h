#pragma once

#include <future>
#include <memory>
#include <string>
#include <vector>

#include "burnish/train/checkpoint/checkpoint.h"

namespace burnish::train {

/// Writes a run's checkpoints, one at a time and by default in the background, and tidies the
/// output folder after each. Any call throws the failure of an earlier write.
class CheckpointSaver {
 public:
  /// `spare_bytes` of host memory may be used to let training go on sooner.
  CheckpointSaver(const CheckpointSources& parts, int64_t resumed_step, int64_t spare_bytes,
                  Notifier notices);

  enum Kind : uint8_t {
    kRegular,    // holds only the model, if the options say so
    kResumable,  // can be resumed
    kEmergency,  // likewise; its weights may be past saving, so no earlier ones make way for them
  };
  void start(const TrainerState& progress, Kind kind);
  /// Comes before the weights, the moments or the objective's tensors change.
  void release();
  /// Returns once all is on the disk.
  void wait();
  [[nodiscard]] bool is_writing() const;
  /// Comes before the final model is saved. Renames what it would replace of the files that have
  /// appeared during the run.
  void clear_final_model_path() const;
  /// Comes once the final model is saved.
  void on_final_model();

  /// The last step that is known to be on the disk in a form that can be resumed.
  [[nodiscard]] int64_t saved_step() const { return saved_step_; }

 private:
  /// What the writing thread has to tell, and whether that is a warning.
  using Messages = std::vector<std::pair<std::string, bool>>;

  [[nodiscard]] std::vector<std::string> conflicting_files() const;
  void move_aside_conflicts(bool has_failed, const Notify& notify) const;

  CheckpointSources sources_;
  const comm::Mesh& mesh_;
  int64_t resumed_step_;
  int64_t spare_bytes_;
  Notifier notifier_;
  std::vector<std::string> files_at_start_;
  int64_t saved_step_;
  int64_t saving_step_ = 0;
  bool has_saved_ = false;
  std::unique_ptr<CheckpointSnapshot> snapshot_;
  /// It comes last, so that it waits for its thread before the rest is gone.
  std::future<Messages> writing_;
};

}  // namespace burnish::train
