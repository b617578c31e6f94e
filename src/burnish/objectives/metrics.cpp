#include "burnish/objectives/metrics.h"

#include <ATen/ops/stack.h>

#include <algorithm>
#include <cmath>

#include "burnish/ops/runtime/device.h"

namespace burnish::objectives {

void MetricAccumulator::add(const Metrics& metrics, double weight) {
  for (const auto& [name, value] : metrics) {
    auto entry = std::ranges::find(entries, name, &Entry::name);
    if (entry == entries.end()) entry = entries.insert(entry, {name});
    entry->sum += value * weight;
    entry->weight += weight;
  }
}

Metrics MetricAccumulator::means() const {
  Metrics metrics;
  for (const Entry& entry : entries) metrics.emplace_back(entry.name, entry.sum / entry.weight);
  // Batches may hold only one side, so a margin is taken between the two means.
  const auto find = [&](const char* name) {
    return std::ranges::find(metrics, name, &Metrics::value_type::first);
  };
  if (find("rewards/chosen") == metrics.end() || find("rewards/rejected") == metrics.end())
    return metrics;
  const double margin = find("rewards/chosen")->second - find("rewards/rejected")->second;
  if (find("rewards/margins") == metrics.end()) metrics.emplace_back("rewards/margins", 0);
  find("rewards/margins")->second = margin;
  return metrics;
}

void DeviceMetrics::add(const std::string& name, const Tensor& value) {
  names_.push_back(name);
  values_.push_back(value.detach().to(at::kFloat).reshape({}));
}

void DeviceMetrics::add_mean(const std::string& name, const Tensor& values, const Tensor& picked) {
  add(name, values.masked_fill(picked.logical_not(), 0).sum() / picked.sum());
}

PendingResult DeviceMetrics::pending(StepResult known) const {
  const auto read = [names = names_, values = ops::AsyncHostCopy(at::stack(values_)),
                     known = std::move(known)] {
    const Tensor host = values.get();
    StepResult outcome = known;
    for (size_t i = 0; i < names.size(); ++i) {
      outcome.metrics.emplace(outcome.metrics.begin() + i, names[i],
                              host.const_data_ptr<float>()[i]);
    }
    std::erase_if(outcome.metrics, [](const auto& figure) {
      return std::isnan(figure.second) && figure.first != "loss";
    });
    return outcome;
  };
  return {values_.front() * 0, read};
}

std::vector<std::vector<int64_t>> index_chunks(int64_t rows, int64_t at_once) {
  std::vector<std::vector<int64_t>> turns((rows + at_once - 1) / at_once);
  for (int64_t row = 0; row < rows; ++row) turns[row / at_once].push_back(row);
  return turns;
}

StepResult evaluate_in_chunks(
    int64_t rows, int64_t at_once,
    const std::function<PendingResult(std::span<const int64_t>)>& evaluate,
    const std::function<bool(const std::string& figure, int64_t row)>& covers) {
  StepResult all;
  MetricAccumulator sums;
  for (const auto& turn : index_chunks(rows, at_once)) {
    const StepResult outcome = evaluate(turn).get();
    for (const auto& figure : outcome.metrics) {
      const auto counts = [&](int64_t row) { return !covers || covers(figure.first, row); };
      sums.add({figure}, static_cast<double>(std::ranges::count_if(turn, counts)));
    }
    all.tokens += outcome.tokens;
    all.targets += outcome.targets;
  }
  all.metrics = sums.means();
  return all;
}

}  // namespace burnish::objectives
