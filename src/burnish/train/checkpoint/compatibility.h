#pragma once

#include "burnish/train/checkpoint/checkpoint.h"

/// Whether a checkpoint belongs to the run that resumes it.
namespace burnish::train {

/// Where a resumed run starts.
struct ResumePoint {
  store::Path folder;
  int64_t step = 0;
  bool has_same_data = true;  // false only under ignore_data_skip
};

/// Compares a verified checkpoint's signature with the run's. Rejects it if a strict setting
/// differs, and warns of each advisory one that does.
ResumePoint check_checkpoint(const store::Path& folder, const RunSignature& signature,
                             const TrainableModel& model, const TrainOptions& options,
                             const Notify& warn);

}  // namespace burnish::train
