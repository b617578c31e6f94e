#pragma once

#include <optional>
#include <set>
#include <string>

#include "burnish/models/model.h"
#include "burnish/objectives/objective.h"
#include "burnish/store/distributed_writer.h"
#include "burnish/train/notifier.h"
#include "burnish/train/options.h"

/// A checkpoint is a folder that transformers or PEFT can load, with the optimizer's moments and
/// the run's progress beside the weights. docs/checkpoints.md gives the format.
namespace burnish::train {

using objectives::RunSignature;

constexpr const char* kStateFile = "burnish_state.json";

/// The best evaluation so far.
struct BestCheckpoint {
  int64_t step = 0;
  double value = 0;
  store::Path folder;  // of that step's checkpoint
};

/// How far a run has come. Data order, random numbers and the learning rate follow from the step.
struct TrainerState {
  int64_t step = 0;
  int64_t tokens = 0;
  double loss_sum = 0;
  objectives::MetricAccumulator unlogged;
  std::optional<optim::LossScale> loss_scale;
  std::optional<BestCheckpoint> best;
  int64_t stale_evaluations = 0;  // in a row, none of which was clearly better than the best
};

/// What a run trains with, which a checkpoint saves and restores.
struct CheckpointSources {
  models::Model& model;
  optim::Optimizer& optimizer;
  objectives::Objective& objective;
  const TrainOptions& options;
  const RunSignature& signature;
  const store::Files& files;
  std::string eval_fingerprint;  // its fingerprint
};

/// A checkpoint that is yet to be written. It holds the progress, but only refers to the tensors.
class CheckpointSnapshot {
 public:
  /// With `only_model` it cannot be resumed.
  CheckpointSnapshot(const CheckpointSources& parts, const TrainerState& progress, bool only_model);

  /// Writes the folder whole or not at all, on any thread. On the first rank, `make_way` is called
  /// when all is on the disk, just before the folder takes its name.
  void write(const store::Path& folder, const std::function<void()>& make_way);
  /// While `write` runs: returns once the tensors may change.
  void release(int64_t spare_bytes) { writer_.release_sources(spare_bytes); }
  /// The names of its files that no checksum covers: the configs and the tokenizer's.
  [[nodiscard]] const std::set<std::string>& unchecked() const { return unchecked_; }

 private:
  std::string state_;
  std::set<std::string> checked_;  // the files that a resumed run reads
  std::set<std::string> unchecked_;
  const comm::Mesh& mesh_;
  store::DistributedWriter writer_;
};

/// Refuses a checkpoint unless every byte is as it was written. One from a later release passes.
void verify_checkpoint(const store::Path& folder, bool only_model = false);
/// Whether the folder that `best` names holds that very evaluation's checkpoint.
bool is_saved(const BestCheckpoint& best);
/// Refuses the state of a checkpoint from a later release.
Fields read_state(const store::Path& folder);
/// Takes one that has been checked.
TrainerState load_checkpoint(const store::Path& folder, bool has_same_data,
                             const CheckpointSources& parts, const Notifier& notices);

}  // namespace burnish::train
