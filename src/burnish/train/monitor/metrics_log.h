#pragma once

#include <fstream>

#include "burnish/objectives/objective.h"
#include "burnish/store/files.h"

namespace burnish::train {

using objectives::Metrics;

/// Whether a metric of this name is a whole number.
bool is_integer_metric(const std::string& key);

/// metrics.jsonl: one JSON object a line, flushed at once.
class MetricsLog {
 public:
  /// A run that resumes after `resumed_step` keeps the lines up to it. With 0, none is kept.
  MetricsLog(const store::Path& folder, int64_t resumed_step);
  void write(const Metrics& line);

 private:
  store::Path path_;
  std::ofstream file_;
};

}  // namespace burnish::train
