#include "burnish/objectives/advantages.h"

#include <algorithm>
#include <cmath>

#include "burnish/core/error.h"

namespace burnish::objectives {
namespace {

using Values = std::vector<double>;

constexpr double kStdEpsilon = 1e-4;

/// The mean and sample standard deviation of the values that are not NaN. The deviation is NaN for
/// fewer than two.
struct MeanStd {
  double mean = 0;
  double deviation = 0;

  explicit MeanStd(std::span<const double> values) {
    double count = 0;
    for (const double value : values) {
      if (std::isnan(value)) continue;
      mean += value;
      ++count;
    }
    mean /= count;
    for (const double value : values)
      deviation += std::isnan(value) ? 0 : std::pow(value - mean, 2);
    deviation = count > 1 ? std::sqrt(deviation / (count - 1)) : NAN;
  }
};

MeanStd group_stats(const Values& values, size_t member, size_t group) {
  return MeanStd(std::span(values).subspan(member / group * group, group));
}

/// NaN where no function gave a reward.
Values weighted_sum(const Rewards& rewards, const Values& weights) {
  Values sums(rewards.front().size(), NAN);
  for (size_t function = 0; function < rewards.size(); ++function) {
    for (size_t i = 0; i < sums.size(); ++i) {
      const double reward = rewards[function][i];
      if (!std::isnan(reward))
        sums[i] = (std::isnan(sums[i]) ? 0 : sums[i]) + reward * weights[function];
    }
  }
  return sums;
}

void check_rewards(const Rewards& rewards, int64_t completions, const RewardOptions& options) {
  require(rewards.size() == options.names.size(),
          "There are {} reward functions, but {} gave rewards.", options.names.size(),
          rewards.size());
  for (size_t function = 0; function < rewards.size(); ++function) {
    const std::string& name = options.names[function];
    require(std::ssize(rewards[function]) == completions,
            "The reward function {} returned {} rewards for {} completions. Return one for each.",
            name, rewards[function].size(), completions);
    require(std::ranges::none_of(rewards[function], [](double x) { return std::isinf(x); }),
            "The reward function {} returned an infinite reward. Return a number, or None.", name);
  }
}

}  // namespace

RewardOptions RewardOptions::read(const Fields& fields) {
  RewardOptions options{.names = fields.get<std::vector<std::string>>("reward_names")};
  if (options.names.empty()) fields.fail("reward_names", "is empty. Give a reward function");
  options.weights = fields.get("reward_weights", Values(options.names.size(), 1));
  if (options.weights.size() != options.names.size()) {
    fields.fail("reward_weights", formatted("must have {} entries, one for each reward function",
                                            options.names.size()));
  }
  options.scale = static_cast<Scale>(fields.choice("scale_rewards", {"group", "batch", "none"}));
  options.normalize_then_sum = fields.choice("multi_objective_aggregation",
                                             {"sum_then_normalize", "normalize_then_sum"}) == 1;
  return options;
}

Advantages compute_advantages(const Rewards& rewards, int64_t completions, int64_t group,
                              const RewardOptions& options) {
  check_rewards(rewards, completions, options);
  const Values totals = weighted_sum(rewards, options.weights);
  Values compared = totals;
  if (options.normalize_then_sum) {
    Rewards normalized = rewards;
    for (size_t function = 0; function < rewards.size(); ++function) {
      for (int64_t i = 0; i < completions; ++i) {
        const MeanStd stats = group_stats(rewards[function], i, group);
        const double deviation = std::isnan(stats.deviation) ? 0 : stats.deviation;
        normalized[function][i] = (rewards[function][i] - stats.mean) / (deviation + kStdEpsilon);
      }
    }
    compared = weighted_sum(normalized, options.weights);
  }

  Advantages result;
  const MeanStd batch_stats(compared);
  double zero_std_count = 0;
  for (int64_t i = 0; i < completions; ++i) {
    const MeanStd baseline =
        options.normalize_then_sum ? batch_stats : group_stats(compared, i, group);
    const double deviation =
        options.scale == RewardOptions::kBatch ? batch_stats.deviation : baseline.deviation;
    double advantage = compared[i] - baseline.mean;
    if (options.normalize_then_sum || options.scale != RewardOptions::kNone) {
      advantage /= deviation + kStdEpsilon;
    }
    result.values.push_back(std::isnan(advantage) ? 0 : advantage);
    zero_std_count += deviation <= 1e-8 ? 1 : 0;
  }

  const auto count = static_cast<double>(completions);
  const auto missing = std::ranges::count_if(totals, [](double x) { return std::isnan(x); });
  result.metrics = {{"reward", MeanStd(totals).mean},
                    {"reward_std", MeanStd(totals).deviation},
                    {"frac_reward_zero_std", zero_std_count / count},
                    {"rewards/missing", missing}};
  for (size_t function = 0; function < rewards.size(); ++function) {
    const MeanStd stats(rewards[function]);
    result.metrics.emplace_back(formatted("rewards/{}/mean", options.names[function]), stats.mean);
    result.metrics.emplace_back(formatted("rewards/{}/std", options.names[function]),
                                stats.deviation);
  }
  return result;
}

}  // namespace burnish::objectives
