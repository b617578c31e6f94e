#pragma once

#include <cstdint>
#include <optional>

#include "burnish/objectives/objective.h"
#include "burnish/plan/memory.h"

namespace burnish::train {

struct MemoryRequest {
  plan::WorkloadStats stats;
  plan::MemoryOverrides overrides;
  optim::OptimizerOptions optimizer;
  int64_t used_bytes = 0;  // in use already, the weights among them
  std::optional<int64_t> limit_bytes;
};

struct MemoryPlan {
  objectives::ExecutionOptions execution;
  int64_t peak_bytes = 0;
  plan::Memory parts;
};

/// The fastest way to train that fits the limit. If none does, refuses with the size needed, and
/// with the options that would lower it.
MemoryPlan plan_memory(const nn::Decoder& model, const MemoryRequest& request);

}  // namespace burnish::train
