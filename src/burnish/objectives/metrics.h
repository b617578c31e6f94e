#pragma once

#include <functional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "burnish/ops/runtime/tensor.h"

namespace burnish::objectives {

/// Named values, in the order in which they are logged.
using Metrics = std::vector<std::pair<std::string, double>>;

/// Weighted means of metrics, each of which may be absent from some steps.
struct MetricAccumulator {
  struct Entry {
    std::string name;
    double sum = 0;
    double weight = 0;
  };
  std::vector<Entry> entries;

  void add(const Metrics& metrics, double weight = 1);
  [[nodiscard]] Metrics means() const;
};

struct StepResult {
  Metrics metrics;  // "loss" first
  int64_t tokens = 0;
  int64_t targets = 0;
  /// The file locations of the rows whose loss is not finite, or of all rows if those are unknown.
  std::vector<std::string> suspect_rows;
  int64_t reused_tokens = 0;  // for throughput, in a step whose tokens an earlier step counted

  [[nodiscard]] double loss() const { return metrics.front().second; }
};

/// The result of forward and backward passes that the device may still be running.
struct PendingResult {
  Tensor non_finite;  // an fp32 scalar on the device: NaN if the loss is not finite, else 0
  /// Waits for these passes, but not for work queued later. It may be a collective.
  std::function<StepResult()> get;
};

/// Scalar metrics on the device, which are copied to the host together.
class DeviceMetrics {
 public:
  explicit DeviceMetrics(const Tensor& loss) { add("loss", loss); }

  void add(const std::string& name, const Tensor& value);
  /// The mean of the values where the bool `mask` is set.
  void add_mean(const std::string& name, const Tensor& values, const Tensor& mask);
  /// These metrics, followed by those of `known`. A NaN metric is dropped, unless it is the loss.
  [[nodiscard]] PendingResult pending(StepResult known) const;

 private:
  std::vector<std::string> names_;
  Tensors values_;
};

/// Evaluates examples [0, count) in chunks, and weights each chunk's metric by the number of
/// examples that it `covers`: by default, all.
StepResult evaluate_in_chunks(
    int64_t count, int64_t chunk_size,
    const std::function<PendingResult(std::span<const int64_t>)>& evaluate,
    const std::function<bool(const std::string& metric, int64_t index)>& covers = {});

/// The indices [0, count), in chunks.
std::vector<std::vector<int64_t>> index_chunks(int64_t count, int64_t chunk_size);

}  // namespace burnish::objectives
