#include "burnish/train/checkpoint/disk_space.h"

#include <algorithm>
#include <cmath>

#include "burnish/core/error.h"
#include "burnish/core/format.h"
#include "burnish/train/checkpoint/output_dir.h"
#include "burnish/train/checkpoint/tensors.h"

namespace burnish::train {
namespace {

namespace fs = std::filesystem;

double period_of(const StepInterval& interval, const StepRange& steps) {
  return interval.strategy == StepInterval::kEpoch ? static_cast<double>(steps.per_epoch)
                                                   : interval.period(steps.total);
}

/// The checkpoints that are certain to come. save_minutes and new best metrics may add more.
double checkpoints_ahead(const TrainOptions& options, const StepRange& steps) {
  if (steps.done >= steps.total) return 0;
  const StepInterval& saving = options.save_interval;
  if (saving.strategy == StepInterval::kNever) return options.best_metric ? 1 : 0;
  if (saving.strategy == StepInterval::kBest) return 1;
  const auto done = static_cast<double>(steps.done);
  auto last = static_cast<double>(steps.total);
  // Under early stopping, the step count is often a bound that no run is meant to reach.
  if (options.early_stopping_patience > 0) {
    const double evaluations = static_cast<double>(options.early_stopping_patience) + 1;
    last = std::min(last, done + evaluations * period_of(options.eval_interval, steps));
  }
  const double period = period_of(saving, steps);
  return std::ceil(last / period) - std::floor(done / period);
}

double bytes_under(const store::Path& folder) {
  double bytes = 0;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(folder, ignored)) {
    if (fs::is_regular_file(entry.symlink_status()))
      bytes += static_cast<double>(entry.file_size());
  }
  return bytes;
}

}  // namespace

void require_disk_space(const TrainOptions& options, const TrainableModel& model,
                        const store::Files& files, const StepRange& steps) {
  std::error_code error;
  const fs::space_info disk = fs::space(options.output_dir, error);
  if (error || disk.capacity == 0) return;  // as some FUSE mounts report

  auto extra_bytes = static_cast<double>(model.preserved_bytes(at::kFloat));
  for (const auto& [name, bytes] : files) extra_bytes += static_cast<double>(bytes.size());
  const auto trained = static_cast<double>(model.num_parameters(true));
  const double saved =
      model.has_adapter() ? trained : static_cast<double>(model.num_parameters(false));
  const double checkpoint = checkpoint_bytes(options, saved, trained) + extra_bytes;
  const auto model_in = [&](at::ScalarType dtype) {
    return saved * static_cast<double>(c10::elementSize(dtype)) + extra_bytes;
  };
  // If 16 bits would round the fine-tune away, the model is saved again in fp32, and both copies
  // exist for a moment.
  const double fp32_copy = options.save_dtype == at::kFloat ? 0 : model_in(at::kFloat);
  const double result = model_in(options.save_dtype) + fp32_copy;

  double earlier = 0;   // this run's checkpoints that count towards the limit
  double replaced = 0;  // bytes of an overwritten run's, freed after the first save
  for (const auto& [step, folder] : checkpoints_in(options.output_dir)) {
    if (options.overwrites_run()) {
      replaced += fs::is_symlink(folder) ? 0 : bytes_under(folder);
    } else if (step <= steps.done && may_prune(options, step, folder)) {
      ++earlier;
    }
  }
  const double ahead = checkpoints_ahead(options, steps);
  const double limit = options.save_total_limit > 0
                           ? static_cast<double>(std::max<int64_t>(options.save_total_limit,
                                                                   options.best_metric ? 2 : 1))
                           : INFINITY;
  // An old checkpoint is removed only after a newer one is complete.
  const double peak_count = std::min(ahead, std::max(limit + 1 - earlier, 1.0));
  const double needed =
      ahead == 0 ? result
                 : std::max({checkpoint, peak_count * checkpoint - replaced,
                             std::min(ahead, limit - earlier) * checkpoint + result - replaced});
  const auto free = static_cast<double>(disk.available);
  if (needed <= free) return;
  const std::string checkpoints = formatted("{:.0f} checkpoint{} of {} and ", peak_count,
                                            peak_count > 1 ? "s" : "", format_bytes(checkpoint));
  std::string final_model = format_bytes(model_in(options.save_dtype));
  std::vector<std::string> fixes;
  if (ahead > 0)
    fixes = {"save_total_limit", "save_steps", "checkpoint_quantization", "save_strategy"};
  if (fp32_copy > 0) {
    final_model +=
        formatted(" (and {} more if it must be written again in float32)", format_bytes(fp32_copy));
    fixes.emplace_back("`--dtype float32`, which writes it once");
  }
  reject(
      "The run needs {} in {}, for {}a final model of {}, but the disk has {} free. Free some "
      "space, or choose another output_dir.{}",
      format_bytes(needed), options.output_dir.string(), ahead > 0 ? checkpoints : "", final_model,
      format_bytes(free), fixes.empty() ? "" : formatted(" To need less, set: {}.", joined(fixes)));
}

}  // namespace burnish::train
