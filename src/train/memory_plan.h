#pragma once

#include <cstdint>
#include <optional>

#include "burnish/nn/decoder.h"
#include "burnish/objectives/objective.h"
#include "burnish/optim/optimizer.h"

namespace burnish::train {

struct MemoryRequest {
  int64_t longest_document = 0;
  int64_t largest_update = 0;      // in tokens
  int64_t micro_batch_tokens = 0;  // 0 to choose
  std::optional<bool> recompute;   // all or nothing; unset to choose
  optim::OptimizerOptions optimizer;
  int64_t held_bytes = 0;  // in use already, the weights among them
  std::optional<int64_t> limit_bytes;
  int64_t most_patches = 0;  // of a vision tower, in one document
};

struct MemoryPlan {
  objectives::Execution execution;
  int64_t peak_bytes = 0;
};

/// The fastest way to train that fits the limit. If none does, refuses with the size needed, and
/// with the options that would lower it.
MemoryPlan plan_memory(nn::Decoder& model, const MemoryRequest& request);

}  // namespace burnish::train
