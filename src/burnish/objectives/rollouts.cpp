#include "burnish/objectives/rollouts.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>

#include "burnish/core/error.h"
#include "burnish/core/fields.h"

namespace burnish::objectives {
namespace {

constexpr const char* kFile = "rollouts.json";
constexpr int64_t kVersion = 1;

template <class T, class Stored>
std::vector<T> list_in(const Fields& fields, const std::string& key) {
  const auto stored = fields.get<std::vector<Stored>>(key);
  return {stored.begin(), stored.end()};
}

/// JSON has no NaN. A step that met one was never applied, and is recomputed on resuming.
std::vector<float> finite(const std::vector<float>& values) {
  const bool all = std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
  return all ? values : std::vector<float>{};
}

void add_lengths(Metrics& metrics, const std::vector<double>& lengths, const char* name) {
  const auto [shortest, longest] =
      lengths.empty() ? std::ranges::minmax({0.0}) : std::ranges::minmax(lengths);
  const double count = std::max(static_cast<double>(lengths.size()), 1.0);
  metrics.emplace_back(formatted("completions/mean_{}", name),
                       std::reduce(lengths.begin(), lengths.end()) / count);
  metrics.emplace_back(formatted("completions/min_{}", name), shortest);
  metrics.emplace_back(formatted("completions/max_{}", name), longest);
}

}  // namespace

Metrics Rollouts::length_metrics() const {
  std::vector<double> every;
  std::vector<double> stopped;
  for (const Rollout& rollout : all) {
    every.push_back(static_cast<double>(rollout.completion.tokens.size()));
    if (rollout.completion.stopped) stopped.push_back(every.back());
  }
  Metrics metrics{{"completions/clipped_ratio",
                   1 - static_cast<double>(stopped.size()) / static_cast<double>(every.size())}};
  add_lengths(metrics, every, "length");
  add_lengths(metrics, stopped, "terminated_length");
  return metrics;
}

void Rollouts::add_to(store::Files& files) const {
  Json completions = Json::array();
  for (const Rollout& rollout : all) {
    completions.push_back({{"row", rollout.prompt_index},
                           {"tokens", rollout.completion.tokens},
                           {"stopped", rollout.completion.stopped},
                           {"advantage", rollout.advantage},
                           {"old", finite(rollout.old_log_probs)},
                           {"reference", finite(rollout.ref_log_probs)}});
  }
  const Json state{
      {"format_version", kVersion}, {"first_update", first_step}, {"completions", completions}};
  files[kFile] = state.dump() + "\n";
}

Rollouts Rollouts::read(const store::Path& folder) {
  const Fields state = Fields::read(folder / kFile);
  if (state.size("format_version") > kVersion) {
    state.fail("format_version", "is from a later release. Upgrade Burnish");
  }
  Rollouts rollouts{.first_step = state.get<int64_t>("first_update")};
  for (const Json& entry : state.json().value("completions", Json::array())) {
    const Fields fields(entry, state.source());
    rollouts.all.push_back(
        {.prompt_index = fields.get<int64_t>("row"),
         .completion = generate::Completion{.tokens = list_in<int32_t, int64_t>(fields, "tokens"),
                                            .stopped = fields.get<bool>("stopped")},
         .advantage = fields.get<double>("advantage"),
         .old_log_probs = list_in<float, double>(fields, "old"),
         .ref_log_probs = list_in<float, double>(fields, "reference")});
  }
  return rollouts;
}

}  // namespace burnish::objectives
