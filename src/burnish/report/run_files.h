#pragma once

#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>

#include "burnish/core/fields.h"
#include "burnish/report/chart.h"

namespace burnish::report {

/// What a run has written so far.
struct RunFiles {
  std::string name;
  std::map<std::string, std::vector<Point>> metrics;
  Json record = Json::object();  // burnish_run.json, if there is one
  std::vector<Json> samples;     // of completions.jsonl: some of the first, and of the last
  std::vector<std::string> notices;

  /// Refuses a folder that is no run's. A line that cannot be read is passed over, with a notice.
  static RunFiles read(const std::filesystem::path& folder);

  [[nodiscard]] const std::vector<Point>& points(const std::string& metric) const;
  [[nodiscard]] std::optional<double> last(const std::string& metric) const;
  /// Of the record, by a path such as "/versions/torch". Null where there is none.
  [[nodiscard]] const Json& recorded(const std::string& path) const;
};

/// Each with the shortest end of its path that tells it from the others.
std::vector<RunFiles> read_runs(const std::vector<std::filesystem::path>& folders);

/// Text as it is, and any other value as JSON.
std::string text_of(const Json& value);

}  // namespace burnish::report
