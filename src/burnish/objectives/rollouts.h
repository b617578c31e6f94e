#pragma once

#include <vector>

#include "burnish/generate/generate.h"
#include "burnish/objectives/metrics.h"
#include "burnish/store/files.h"

namespace burnish::objectives {

/// One completion, with all that later updates need of it.
struct Rollout {
  int64_t prompt_index = 0;
  generate::Completion completion;
  double advantage = 0;
  std::vector<float> old_log_probs;  // the writing policy's log-probabilities, once they are known
  std::vector<float> ref_log_probs;  // likewise
};

/// The completions of one generation.
struct Rollouts {
  int64_t first_step = -1;  // that trains on them
  std::vector<Rollout> all;

  /// TRL's completions/... figures.
  [[nodiscard]] Metrics length_metrics() const;
  void add_to(store::Files& files) const;
  static Rollouts read(const store::Path& folder);
};

}  // namespace burnish::objectives
