#pragma once

#include <vector>

#include "burnish/generate/generate.h"
#include "burnish/objectives/metrics.h"
#include "burnish/store/files.h"

namespace burnish::objectives {

/// A sampled completion, with everything that later steps need to train on it.
struct Rollout {
  int64_t prompt_index = 0;
  generate::Completion completion;
  double advantage = 0;
  std::vector<float> old_log_probs;  // under the policy that sampled it; empty until known
  std::vector<float> ref_log_probs;  // under the reference model; likewise
};

/// One generation batch.
struct Rollouts {
  int64_t first_step = -1;  // the first step that trains on it
  std::vector<Rollout> all;

  /// TRL's completions/* metrics.
  [[nodiscard]] Metrics length_metrics() const;
  void add_to(store::Files& files) const;
  static Rollouts read(const store::Path& folder);
};

}  // namespace burnish::objectives
