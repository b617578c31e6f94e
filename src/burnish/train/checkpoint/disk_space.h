#pragma once

#include "burnish/train/checkpoint/checkpoint.h"

namespace burnish::train {

/// The steps that a run has yet to take.
struct StepRange {
  int64_t done = 0;
  int64_t total = 0;
  int64_t per_epoch = 1;
};

/// Rejects a run whose disk cannot hold its peak number of checkpoints and its final model.
void require_disk_space(const TrainOptions& options, const TrainableModel& model,
                        const store::Files& files, const StepRange& steps);

}  // namespace burnish::train
