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
  // A KTO batch may hold only one side, so the margin is taken between the two means.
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

void DeviceMetrics::add_mean(const std::string& name, const Tensor& values, const Tensor& mask) {
  add(name, values.masked_fill(mask.logical_not(), 0).sum() / mask.sum());
}

PendingResult DeviceMetrics::pending(StepResult known) const {
  const auto read = [names = names_, values = ops::AsyncHostCopy(at::stack(values_)),
                     known = std::move(known)] {
    const Tensor host = values.get();
    StepResult result = known;
    for (size_t i = 0; i < names.size(); ++i) {
      result.metrics.emplace(result.metrics.begin() + i, names[i], host.const_data_ptr<float>()[i]);
    }
    std::erase_if(result.metrics, [](const auto& metric) {
      return std::isnan(metric.second) && metric.first != "loss";
    });
    return result;
  };
  return {values_.front() * 0, read};
}

std::vector<std::vector<int64_t>> index_chunks(int64_t count, int64_t chunk_size) {
  std::vector<std::vector<int64_t>> chunks((count + chunk_size - 1) / chunk_size);
  for (int64_t index = 0; index < count; ++index) chunks[index / chunk_size].push_back(index);
  return chunks;
}

StepResult evaluate_in_chunks(
    int64_t count, int64_t chunk_size,
    const std::function<PendingResult(std::span<const int64_t>)>& evaluate,
    const std::function<bool(const std::string& metric, int64_t index)>& covers) {
  StepResult all;
  MetricAccumulator sums;
  for (const auto& chunk : index_chunks(count, chunk_size)) {
    const StepResult result = evaluate(chunk).get();
    for (const auto& metric : result.metrics) {
      const auto counts = [&](int64_t index) { return !covers || covers(metric.first, index); };
      sums.add({metric}, static_cast<double>(std::ranges::count_if(chunk, counts)));
    }
    all.tokens += result.tokens;
    all.targets += result.targets;
  }
  all.metrics = sums.means();
  return all;
}

}  // namespace burnish::objectives
