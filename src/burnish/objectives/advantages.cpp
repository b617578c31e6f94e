#include "burnish/objectives/advantages.h"

#include <algorithm>
#include <cmath>

#include "burnish/core/error.h"

namespace burnish::objectives {
namespace {

using Values = std::vector<double>;

constexpr double kLeastDeviation = 1e-4;

/// Of the values that are not NaN. The deviation is over n - 1, and so NaN for fewer than two.
struct Spread {
  double mean = 0;
  double deviation = 0;

  explicit Spread(std::span<const double> values) {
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

Spread of_group(const Values& values, size_t member, size_t group) {
  return Spread(std::span(values).subspan(member / group * group, group));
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

void check(const Rewards& rewards, int64_t completions, const RewardOptions& options) {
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
  check(rewards, completions, options);
  const Values totals = weighted_sum(rewards, options.weights);
  Values compared = totals;
  if (options.normalize_then_sum) {
    Rewards normalised = rewards;
    for (size_t function = 0; function < rewards.size(); ++function) {
      for (int64_t i = 0; i < completions; ++i) {
        const Spread spread = of_group(rewards[function], i, group);
        const double deviation = std::isnan(spread.deviation) ? 0 : spread.deviation;
        normalised[function][i] =
            (rewards[function][i] - spread.mean) / (deviation + kLeastDeviation);
      }
    }
    compared = weighted_sum(normalised, options.weights);
  }

  Advantages result;
  const Spread whole(compared);
  double level = 0;
  for (int64_t i = 0; i < completions; ++i) {
    const Spread own = options.normalize_then_sum ? whole : of_group(compared, i, group);
    const double deviation =
        options.scale == RewardOptions::kBatch ? whole.deviation : own.deviation;
    double advantage = compared[i] - own.mean;
    if (options.normalize_then_sum || options.scale != RewardOptions::kNone) {
      advantage /= deviation + kLeastDeviation;
    }
    result.values.push_back(std::isnan(advantage) ? 0 : advantage);
    level += deviation <= 1e-8 ? 1 : 0;
  }

  const auto count = static_cast<double>(completions);
  const auto missing = std::ranges::count_if(totals, [](double x) { return std::isnan(x); });
  result.metrics = {{"reward", Spread(totals).mean},
                    {"reward_std", Spread(totals).deviation},
                    {"frac_reward_zero_std", level / count},
                    {"rewards/missing", missing}};
  for (size_t function = 0; function < rewards.size(); ++function) {
    const Spread spread(rewards[function]);
    result.metrics.emplace_back(formatted("rewards/{}/mean", options.names[function]), spread.mean);
    result.metrics.emplace_back(formatted("rewards/{}/std", options.names[function]),
                                spread.deviation);
  }
  return result;
}

}  // namespace burnish::objectives
