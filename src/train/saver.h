#pragma once

#include <future>
#include <memory>
#include <string>
#include <vector>

#include "burnish/train/checkpoint.h"

namespace burnish::train {

/// Writes a run's checkpoints, one at a time and by default in the background, and tidies the
/// output folder after each. Any call throws the failure of an earlier write.
class Saver {
 public:
  /// `spare_bytes` of host memory may be used to let training go on sooner.
  Saver(const RunParts& parts, int64_t resumed_step, int64_t spare_bytes, Notices notices);

  enum Kind : uint8_t {
    kRegular,  // holds only the model, if the options say so
    kToStop,   // can be resumed
    kRescue,   // likewise; its weights may be past saving, so no earlier ones make way for them
  };
  void start(const Progress& progress, Kind kind);
  /// Comes before the weights, the moments or the objective's tensors change.
  void release();
  /// Returns once all is on the disk.
  void finish();
  [[nodiscard]] bool is_writing() const;
  /// Comes before the final model is saved. Renames what it would replace of the files that have
  /// appeared during the run.
  void make_way_for_final_model() const;
  /// Comes once the final model is saved.
  void on_final_model();

  /// The last step that is known to be on the disk in a form that can be resumed.
  [[nodiscard]] int64_t saved_step() const { return saved_step_; }

 private:
  /// What the writing thread has to tell, and whether that is a warning.
  using Messages = std::vector<std::pair<std::string, bool>>;

  [[nodiscard]] std::vector<std::string> files_in_the_way() const;
  void set_aside_others(bool has_failed, const Notify& notify) const;

  RunParts parts_;
  const comm::Mesh& mesh_;
  int64_t resumed_step_;
  int64_t spare_bytes_;
  Notices notices_;
  std::vector<std::string> files_at_start_;
  int64_t saved_step_;
  int64_t saving_step_ = 0;
  bool has_saved_ = false;
  std::unique_ptr<Snapshot> snapshot_;
  /// It comes last, so that it waits for its thread before the rest is gone.
  std::future<Messages> writing_;
};

}  // namespace burnish::train
