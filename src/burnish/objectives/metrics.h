#pragma once

#include <functional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "burnish/ops/runtime/tensor.h"

namespace burnish::objectives {

/// Named figures, in the order in which they are logged.
using Metrics = std::vector<std::pair<std::string, double>>;

/// Weighted means of figures, not all of which come each time.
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
  /// The places of the rows whose loss is not finite, or if those are not known, of all rows.
  std::vector<std::string> suspect_rows;
  int64_t reused_tokens = 0;  // for the speed of an update whose tokens were all counted earlier

  [[nodiscard]] double loss() const { return metrics.front().second; }
};

/// An update's passes, which the device may still be working on.
struct PendingResult {
  Tensor non_finite;  // one fp32 value on the device: NaN if the loss is not finite, and else 0
  /// Waits for these passes, but not for later work.
  std::function<StepResult()> get;
};

/// Figures that are single values on the device, to be read in one copy.
class DeviceMetrics {
 public:
  explicit DeviceMetrics(const Tensor& loss) { add("loss", loss); }

  void add(const std::string& name, const Tensor& value);
  /// The mean of the values that a bool tensor picks.
  void add_mean(const std::string& name, const Tensor& values, const Tensor& picked);
  /// The figures, followed by those of `known`. Any but the loss is left out if it is NaN.
  [[nodiscard]] PendingResult pending(StepResult known) const;

 private:
  std::vector<std::string> names_;
  Tensors values_;
};

/// Evaluates `rows` rows so many at a time, and averages each figure by the rows that it covers:
/// by default, all.
StepResult evaluate_in_chunks(
    int64_t rows, int64_t at_once,
    const std::function<PendingResult(std::span<const int64_t>)>& evaluate,
    const std::function<bool(const std::string& figure, int64_t row)>& covers = {});

/// The rows [0, rows), so many at a time.
std::vector<std::vector<int64_t>> index_chunks(int64_t rows, int64_t at_once);

}  // namespace burnish::objectives
