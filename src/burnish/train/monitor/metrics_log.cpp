#include "burnish/train/monitor/metrics_log.h"

#include <nlohmann/json.hpp>

#include "burnish/core/error.h"
#include "burnish/core/fields.h"

namespace burnish::train {
namespace {

constexpr const char* kName = "metrics.jsonl";

}  // namespace

bool is_integer_metric(const std::string& key) {
  return key == "step" || key.ends_with("_tokens") || key.ends_with("_bytes");
}

MetricsLog::MetricsLog(const store::Path& folder, int64_t resumed_step) : path_(folder / kName) {
  std::string kept;
  std::ifstream old(path_);
  for (std::string text; resumed_step > 0 && std::getline(old, text);) {
    // A killed run may have left half a line.
    const Json line = Json::parse(text, nullptr, false);
    if (line.is_object() && line.value("step", Json()) <= resumed_step) kept += text + "\n";
  }
  store::write_files(folder, {{kName, kept}});
  file_.open(path_, std::ios::app);
}

void MetricsLog::write(const Metrics& line) {
  Json object;
  for (const auto& [key, value] : line) {
    object[key] = is_integer_metric(key) ? Json(static_cast<int64_t>(value)) : Json(value);
  }
  if (!(file_ << object.dump() << '\n').flush()) {
    throw RunError(
        formatted("{} could not be written. Check the free disk space.", path_.string()));
  }
}

}  // namespace burnish::train
