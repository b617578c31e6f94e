#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace burnish::optim {

struct LrScheduleOptions {
  double learning_rate = 2e-5;
  std::string type = "linear";  // one of transformers' or DeepSpeed's names
  std::string kwargs = "{}";    // its lr_scheduler_kwargs, as JSON
  double warmup_steps = 0;      // below 1, a fraction of the total steps
};

/// The learning rate of each optimizer step, counted from 0.
using LrSchedule = std::function<double(int64_t step)>;

/// Rejects an unknown type or argument.
LrSchedule make_lr_schedule(const LrScheduleOptions& options, int64_t total_steps);

}  // namespace burnish::optim
