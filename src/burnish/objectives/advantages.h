#pragma once

#include <string>
#include <vector>

#include "burnish/core/fields.h"
#include "burnish/objectives/method.h"

/// From rewards to GRPO's advantages, on the host.
namespace burnish::objectives {

struct RewardOptions {
  enum Scale : uint8_t { kGroup, kBatch, kNone };

  std::vector<std::string> names;
  std::vector<double> weights;
  Scale scale = kGroup;
  bool normalize_then_sum = false;  // each reward within its group, before they are summed

  static RewardOptions read(const Fields& fields);
};

struct Advantages {
  std::vector<double> values;  // 0 for a completion that no function scored
  Metrics metrics;
};

/// Each run of `group` completions has one prompt.
Advantages compute_advantages(const Rewards& rewards, int64_t completions, int64_t group,
                              const RewardOptions& options);

}  // namespace burnish::objectives
