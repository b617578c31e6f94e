#pragma once

#include "burnish/train/checkpoint/checkpoint.h"

namespace burnish::train {

/// The steps that a run has yet to take.
struct StepRange {
  int64_t done = 0;
  int64_t total = 0;
  int64_t per_epoch = 1;
};

/// Refuses a run whose disk cannot hold the checkpoints that it keeps at once and its final model.
void require_disk_space(const TrainOptions& options, models::Model& model,
                        const store::Files& files, const StepRange& steps);

}  // namespace burnish::train
