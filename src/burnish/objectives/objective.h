#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "burnish/nn/decoder.h"
#include "burnish/objectives/metrics.h"
#include "burnish/plan/workload.h"
#include "burnish/store/folder_writer.h"

namespace burnish::objectives {

using Notify = std::function<void(const std::string&)>;

/// Named settings of a run, as text.
using Settings = std::map<std::string, std::string>;

struct RunSignature {
  Settings strict;    // a run cannot go on if one of these changes
  Settings advisory;  // it can, and says so
};

/// How an update is carried out. None of this changes the result, but for rounding.
struct ExecutionOptions {
  int64_t micro_batch_tokens = 0;
  nn::Recompute recompute;
  ops::Fp8 fp8;
  double loss_scale = 1;                  // multiplies the gradient, to keep it in fp16's range
  nn::ExpertLoad* expert_load = nullptr;  // an update's, if the model has experts

  [[nodiscard]] nn::ForwardOptions forward_options() const { return {recompute, fp8, expert_load}; }
};

struct StepInput {
  int64_t step = 0;  // of updates done before it
  std::span<const int64_t> indices;
  uint64_t dropout_seed = 0;  // keys dropout
  bool is_retry = false;      // it was just tried, and its gradient overflowed
};

/// What a run is going to ask of an objective.
struct RunPlan {
  int64_t total_steps = 0;
  /// Each update's rows. It is empty if the objective will only evaluate.
  std::function<std::span<const int64_t>(int64_t number)> indices_at;
  ExecutionOptions execution;
  store::Path folder;  // where work that a resumed run needs may be kept; may be empty
  Notify notify = [](const std::string&) {};
  std::function<bool()> wants_stop;  // optional
};

/// A training method over one data set. The training loop knows no more of either than this.
class Objective {
 public:
  Objective() = default;
  Objective(const Objective&) = delete;
  Objective& operator=(const Objective&) = delete;
  virtual ~Objective() = default;

  [[nodiscard]] virtual int64_t size() const = 0;
  /// What its updates will ask of the machine. It lasts no longer than this does.
  [[nodiscard]] virtual plan::Workload workload() const = 0;
  [[nodiscard]] virtual plan::LongestExample longest_example() const = 0;
  /// Of a vision tower, in one document.
  [[nodiscard]] virtual int64_t max_patches() const { return 0; }
  [[nodiscard]] virtual uint64_t fingerprint() const = 0;
  /// Adds the method's own settings.
  virtual void add_to_signature(RunSignature& /*identity*/) const {}

  /// Comes before a run, while the model is still the one that it starts from.
  virtual void prepare(const RunPlan& /*agenda*/) {}
  /// Tells the model's vision of the pictures in an update that is yet to come.
  virtual void prefetch_images(std::span<const int64_t> /*rows*/,
                               const ExecutionOptions& /*execution*/) const {}
  /// Adds the gradient of the update's loss to the model's. It waits for the device only to
  /// generate.
  [[nodiscard]] virtual PendingResult forward_backward(const StepInput& update,
                                                       const ExecutionOptions& execution) = 0;
  /// Comes once an update is known to be sound.
  virtual void after_step(int64_t /*updates_done*/) {}
  /// Whether its state changes between this update and the next, which must then wait for this one.
  [[nodiscard]] virtual bool changes_state_after(int64_t /*updates_done*/) const { return false; }
  /// The cause and the fix, if no step of the run has had a gradient to learn from.
  [[nodiscard]] virtual std::string no_gradient_reason() const { return {}; }
  /// Scores all rows, with dropout off, after so many updates.
  [[nodiscard]] virtual StepResult evaluate(const ExecutionOptions& execution, int64_t updates) = 0;

  /// Any state that lasts from one update to the next, for a checkpoint. Its tensors may be read
  /// until the next `after_update`.
  virtual void save(store::FolderContents& /*checkpoint*/) const {}
  /// Without `has_same_data`, it leaves out whatever refers to the checkpoint's examples.
  virtual void restore(const store::Path& /*folder*/, bool /*has_same_data*/) {}
};

}  // namespace burnish::objectives
