#include "burnish/objectives/per_source_evaluation.h"

#include <algorithm>

#include "burnish/core/error.h"
#include "burnish/core/hash.h"

namespace burnish::objectives {

std::unique_ptr<Objective> PerSourceEvaluation::create(Sources sources, Weighting weighting) {
  if (sources.empty()) return nullptr;
  if (sources.size() == 1 && sources[0].first.empty()) return std::move(sources[0].second);
  return std::make_unique<PerSourceEvaluation>(std::move(sources), weighting);
}

int64_t PerSourceEvaluation::size() const {
  int64_t sum = 0;
  for (const auto& [name, objective] : sources_) sum += objective->size();
  return sum;
}

plan::LongestExample PerSourceEvaluation::longest_example() const {
  plan::LongestExample longest;
  for (const auto& [name, objective] : sources_) {
    if (const auto candidate = objective->longest_example(); candidate.tokens > longest.tokens)
      longest = candidate;
  }
  return longest;
}

uint64_t PerSourceEvaluation::fingerprint() const {
  if (sources_.size() == 1) return sources_[0].second->fingerprint();
  Hash hash;
  for (const auto& [name, objective] : sources_) hash.add(name).add(objective->fingerprint());
  return hash.value();
}

void PerSourceEvaluation::prepare(const RunPlan& run_plan) {
  for (const auto& [name, objective] : sources_) objective->prepare(run_plan);
}

PendingResult PerSourceEvaluation::forward_backward(const StepInput& /*input*/,
                                                    const ExecutionOptions& /*execution*/) {
  throw_invalid_argument("PerSourceEvaluation only evaluates. Mix the sources to train on them");
}

StepResult PerSourceEvaluation::evaluate(const ExecutionOptions& execution, int64_t global_step) {
  StepResult all;
  MetricAccumulator sums;
  Metrics named;
  for (const auto& [source, objective] : sources_) {
    const StepResult result = objective->evaluate(execution, global_step);
    sums.add(result.metrics,
             static_cast<double>(weighting_ == kByTargets ? result.targets : objective->size()));
    for (const auto& [name, value] : result.metrics)
      named.emplace_back(formatted("{}_{}", source, name), value);
    all.tokens += result.tokens;
    all.targets += result.targets;
  }
  all.metrics = sums.means();
  all.metrics.insert(all.metrics.end(), named.begin(), named.end());
  return all;
}

}  // namespace burnish::objectives
