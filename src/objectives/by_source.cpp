#include "burnish/objectives/by_source.h"

#include <algorithm>

#include "burnish/core/error.h"
#include "burnish/core/hash.h"

namespace burnish::objectives {

std::unique_ptr<Objective> BySource::of(Parts parts, Weighing weighing) {
  if (parts.empty()) return nullptr;
  if (parts.size() == 1 && parts[0].first.empty()) return std::move(parts[0].second);
  return std::make_unique<BySource>(std::move(parts), weighing);
}

int64_t BySource::rows() const {
  int64_t sum = 0;
  for (const auto& [name, part] : parts_) sum += part->rows();
  return sum;
}

plan::LongestExample BySource::longest_example() const {
  plan::LongestExample longest;
  for (const auto& [name, part] : parts_) {
    if (const auto own = part->longest_example(); own.tokens > longest.tokens) longest = own;
  }
  return longest;
}

uint64_t BySource::fingerprint() const {
  if (parts_.size() == 1) return parts_[0].second->fingerprint();
  Hash hash;
  for (const auto& [name, part] : parts_) hash.add(name).add(part->fingerprint());
  return hash.value();
}

void BySource::prepare(const Agenda& agenda) {
  for (const auto& [name, part] : parts_) part->prepare(agenda);
}

Pending BySource::accumulate(const Update& /*update*/, const Execution& /*execution*/) {
  misuse("BySource only evaluates. Mix the sources to train on them");
}

Outcome BySource::evaluate(const Execution& execution, int64_t updates) {
  Outcome all;
  MetricSums sums;
  Metrics named;
  for (const auto& [source, part] : parts_) {
    const Outcome outcome = part->evaluate(execution, updates);
    sums.add(outcome.metrics,
             static_cast<double>(weighing_ == kByTargets ? outcome.targets : part->rows()));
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
