#pragma once

#include <array>
#include <string_view>

#include "burnish/plan/hardware.h"
#include "burnish/plan/job.h"

namespace burnish::plan {

/// The mean step's seconds on the busiest rank. The names in kParts are keys of `burnish plan
/// --json`.
struct Timing {
  double generation = 0;
  double scoring = 0;  // forward passes without gradients
  double forward = 0;
  double head = 0;
  double backward = 0;
  double recompute = 0;
  double optimizer = 0;
  double communication = 0;  // not overlapped with compute
  double pipeline_bubble = 0;
  double precompute = 0;  // once, before the first step; not in the total

  static constexpr std::array<std::pair<std::string_view, double Timing::*>, 9> kParts{
      {{"generation", &Timing::generation},
       {"scoring", &Timing::scoring},
       {"forward", &Timing::forward},
       {"head", &Timing::head},
       {"backward", &Timing::backward},
       {"recompute", &Timing::recompute},
       {"optimizer", &Timing::optimizer},
       {"communication", &Timing::communication},
       {"pipeline_idle", &Timing::pipeline_bubble}}};

  [[nodiscard]] double total() const;
};

Timing timing_of(const ShardedJob& run, const MemoryPolicy& policy, const Hardware& hardware);

}  // namespace burnish::plan
