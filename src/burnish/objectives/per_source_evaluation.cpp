#include "burnish/objectives/per_source_evaluation.h"

#include <algorithm>

#include "burnish/core/error.h"
#include "burnish/core/hash.h"

namespace burnish::objectives {

std::unique_ptr<Objective> PerSourceEvaluation::create(Sources parts, Weighting weighing) {
  if (parts.empty()) return nullptr;
  if (parts.size() == 1 && parts[0].first.empty()) return std::move(parts[0].second);
  return std::make_unique<PerSourceEvaluation>(std::move(parts), weighing);
}

int64_t PerSourceEvaluation::size() const {
  int64_t sum = 0;
  for (const auto& [name, part] : sources_) sum += part->size();
  return sum;
}

plan::LongestExample PerSourceEvaluation::longest_example() const {
  plan::LongestExample longest;
  for (const auto& [name, part] : sources_) {
    if (const auto own = part->longest_example(); own.tokens > longest.tokens) longest = own;
  }
  return longest;
}

uint64_t PerSourceEvaluation::fingerprint() const {
  if (sources_.size() == 1) return sources_[0].second->fingerprint();
  Hash hash;
  for (const auto& [name, part] : sources_) hash.add(name).add(part->fingerprint());
  return hash.value();
}

void PerSourceEvaluation::prepare(const RunPlan& agenda) {
  for (const auto& [name, part] : sources_) part->prepare(agenda);
}

PendingResult PerSourceEvaluation::forward_backward(const StepInput& /*update*/,
                                                    const ExecutionOptions& /*execution*/) {
  throw_invalid_argument("BySource only evaluates. Mix the sources to train on them");
}

StepResult PerSourceEvaluation::evaluate(const ExecutionOptions& execution, int64_t updates) {
  StepResult all;
  MetricAccumulator sums;
  Metrics named;
  for (const auto& [source, part] : sources_) {
    const StepResult outcome = part->evaluate(execution, updates);
    sums.add(outcome.metrics,
             static_cast<double>(weighting_ == kByTargets ? outcome.targets : part->size()));
    for (const auto& [name, value] : outcome.metrics)
      named.emplace_back(formatted("{}_{}", source, name), value);
    all.tokens += outcome.tokens;
    all.targets += outcome.targets;
  }
  all.metrics = sums.means();
  all.metrics.insert(all.metrics.end(), named.begin(), named.end());
  return all;
}

}  // namespace burnish::objectives
