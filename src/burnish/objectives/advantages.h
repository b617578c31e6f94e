#pragma once

#include <string>
#include <vector>

#include "burnish/core/fields.h"
#include "burnish/objectives/method.h"

/// From rewards to GRPO's advantages, on the host.
namespace burnish::objectives {

// Why GRPO's rewards may give no gradient, and the fix.
constexpr const char* kAllCompletionsMasked =
    "Every completion with an advantage was truncated and masked. Raise max_completion_length, or "
    "turn off mask_truncated_completions.";
constexpr const char* kAllRewardsEqual =
    "Each prompt's completions got the same reward, or none. See completions.jsonl, and give "
    "partial credit, or raise num_generations, temperature or max_completion_length.";

struct RewardOptions {
  enum Scale : uint8_t { kGroup, kBatch, kNone };

  std::vector<std::string> names;
  std::vector<double> weights;
  Scale scale = kGroup;
  bool normalize_then_sum = false;  // normalize each reward within its group before summing

  static RewardOptions read(const Fields& fields);
};

struct Advantages {
  std::vector<double> values;  // 0 for a completion that no function scored
  Metrics metrics;
};

/// Every `group` consecutive completions share a prompt.
Advantages compute_advantages(const Rewards& rewards, int64_t completions, int64_t group,
                              const RewardOptions& options);

}  // namespace burnish::objectives
