#pragma once

#include <array>
#include <string_view>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "burnish/data/sampler.h"
#include "burnish/ops/loss/cross_entropy.h"
#include "burnish/ops/quant/fp8.h"
#include "burnish/optim/loss_scale.h"
#include "burnish/optim/lr_schedule.h"
#include "burnish/optim/optimizer.h"
#include "burnish/store/folder_writer.h"
#include "burnish/train/moe_balancer.h"

namespace burnish::train {

/// When something is done during a run.
struct StepInterval {
  enum Strategy : uint8_t { kNever, kSteps, kEpoch, kBest };
  Strategy strategy = kNever;
  double steps = 0;  // below 1, a share of all steps

  /// Under kSteps, the steps from one time to the next.
  [[nodiscard]] double period(int64_t total_steps) const;
  [[nodiscard]] bool is_due(int64_t step, int64_t total_steps, bool ends_epoch) const;
};

enum class CheckpointQuantization : uint8_t { kNone, kInt8, kInt4 };
inline constexpr std::array<std::string_view, 3> kCheckpointQuantizations{"none", "int8", "int4"};
enum class MemoryMode : uint8_t { kAuto, kFast, kLean };

/// What makes one evaluation better than another.
struct BestMetric {
  std::string metric;  // as it is logged, with eval_ in front
  bool greater_is_better = false;
};

/// The defaults are TRL's.
struct TrainOptions {
  store::Path output_dir;
  bool overwrite_output_dir = false;
  /// A checkpoint's folder, or "true" for the newest whole one under `output_dir`. "auto" is
  /// the same, but starts afresh where there is none at all.
  std::optional<std::string> resume_from_checkpoint;
  /// Resumes although the data has changed, at the checkpoint's step in the new order.
  bool ignore_data_skip = false;
  /// The steps of checkpoints in `output_dir` that the run reads, which `save_total_limit` spares.
  std::vector<int64_t> input_checkpoints;

  data::SamplerOptions sampler{.seed = 42};
  /// An update has this many times the sampler's rows; by default, the data-parallel ranks.
  std::optional<int64_t> batch_ranks;
  double num_train_epochs = 3;
  int64_t max_steps = -1;  // if positive, in place of the epochs
  uint64_t seed = 42;      // of dropout
  ops::CrossEntropyOptions loss;
  double mtp_loss_weight = 0;  // of multi-token prediction
  MoeBalanceOptions router_balancing;
  optim::LrScheduleOptions schedule;
  optim::OptimizerOptions optimizer;
  optim::LossScaleOptions loss_scale;  // for a model that computes in fp16
  ops::Fp8 fp8;

  StepInterval logging_interval{StepInterval::kSteps, 10};
  bool logging_first_step = false;
  StepInterval eval_interval;
  double eval_delay = 0;
  bool eval_on_start = false;
  StepInterval save_interval{StepInterval::kSteps, 500};
  int64_t save_total_limit = 0;  // 0 keeps all
  bool save_only_model = false;
  double save_minutes = 0;  // if positive, the most that pass between checkpoints, but for a step
  bool async_save = true;
  CheckpointQuantization checkpoint_quantization = CheckpointQuantization::kNone;
  int64_t max_shard_bytes = store::kShardBytes;
  std::optional<BestMetric> best_metric;
  bool load_best_model_at_end = false;
  int64_t early_stopping_patience = 0;  // 0 never stops early
  double early_stopping_threshold = 0;
  at::ScalarType save_dtype = at::kFloat;  // of the final model

  std::string processor_kwargs = "{}";  // that made the pixels, so that a resumed run can tell
  bool cache_vision_outputs = true;     // of a frozen tower, where a picture comes more than once
  MemoryMode memory_mode = MemoryMode::kAuto;
  std::optional<bool> gradient_checkpointing;  // unset: only when memory is short
  std::optional<int64_t> max_memory_bytes;     // to plan for, if the device has more
  int64_t micro_batch_tokens = 0;              // 0: chosen for the machine

  [[nodiscard]] bool resumes_latest() const {
    return resume_from_checkpoint == "true" || resume_from_checkpoint == "auto";
  }
  /// Whether what the output folder holds is this run's own past.
  [[nodiscard]] bool resumes_in_place() const;
  [[nodiscard]] bool overwrites_run() const { return overwrite_output_dir && !resumes_in_place(); }

  /// From transformers' option names. Refuses an unknown one, and a value out of range.
  static TrainOptions from_json(const std::string& text);
};

}  // namespace burnish::train
