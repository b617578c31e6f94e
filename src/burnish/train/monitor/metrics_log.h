#pragma once

#include <fstream>

#include "burnish/objectives/objective.h"
#include "burnish/store/files.h"

namespace burnish::train {

using objectives::Metrics;

/// Whether the metric is a count, which is logged as an integer.
bool is_integer_metric(const std::string& key);

/// Writes metrics.jsonl: one JSON object per line, flushed after each.
class MetricsLog {
 public:
  /// Keeps the existing lines up to and including `resumed_step`. 0 starts an empty file.
  MetricsLog(const store::Path& folder, int64_t resumed_step);
  void write(const Metrics& line);

 private:
  store::Path path_;
  std::ofstream file_;
};

}  // namespace burnish::train
