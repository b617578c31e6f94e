#include "burnish/report/run_files.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <fstream>
#include <functional>

#include "burnish/core/error.h"

namespace burnish::report {
namespace {

namespace fs = std::filesystem;

constexpr const char* kMetrics = "metrics.jsonl";
constexpr const char* kRecord = "burnish_run.json";
constexpr int64_t kRecordVersion = 1;
constexpr size_t kSamplesAtAnEnd = 4;

/// Passes on each line that is an object with a step.
void read_lines(const fs::path& file, std::vector<std::string>& notices,
                const std::function<void(double step, Json line)>& take) {
  std::ifstream stream(file);
  int64_t number = 0;
  int64_t bad = 0;
  int64_t first_bad = 0;
  for (std::string text; std::getline(stream, text);) {
    ++number;
    if (text.find_first_not_of(" \t\r") == std::string::npos) continue;
    Json line;
    try {
      line = parse_json(text, "");
    } catch (const InputError&) {
      line = nullptr;
    }
    if (line.is_object() && line["step"].is_number()) {
      const auto step = line["step"].get<double>();
      take(step, std::move(line));
    } else if (bad++ == 0) {
      first_bad = number;
    }
  }
  if (bad == 0) return;
  notices.push_back(formatted("{}, line {} cannot be read and is left out{}.", file.string(),
                              first_bad, bad > 1 ? formatted(", with {} more", bad - 1) : ""));
}

void read_metrics(const fs::path& file, RunFiles& run) {
  read_lines(file, run.notices, [&](double step, const Json& line) {
    for (const auto& [name, value] : line.items()) {
      if (value.is_number() && std::abs(value.get<double>()) < 1e300)
        run.metrics[name].push_back({step, value.get<double>()});
    }
  });
  for (auto& [name, points] : run.metrics) std::ranges::stable_sort(points, {}, &Point::step);
  require(!run.metrics.empty() || run.notices.empty(),
          "{} has no line with a step. Restore the file, as UTF-8.", file.string());
}

void read_samples(const fs::path& file, RunFiles& run) {
  std::vector<Json> latest;
  std::optional<double> first_step;
  double latest_step = 0;
  read_lines(file, run.notices, [&](double step, Json line) {
    if (!first_step) first_step = step;
    if (std::exchange(latest_step, step) != step) latest.clear();
    std::vector<Json>& end = step == first_step ? run.samples : latest;
    if (end.size() < kSamplesAtAnEnd) end.push_back(std::move(line));
  });
  run.samples.insert(run.samples.end(), latest.begin(), latest.end());
}

std::string end_of(const fs::path& folder, int64_t parts) {
  const std::deque<fs::path> all(folder.begin(), folder.end());
  fs::path end;
  for (auto part = all.end() - std::min(parts, std::ssize(all)); part != all.end(); ++part)
    end /= *part;
  return end.string();
}

}  // namespace

RunFiles RunFiles::read(const fs::path& folder) {
  require(fs::is_directory(folder), "{} is not a folder. Name a run's output_dir.",
          folder.string());
  require(fs::is_regular_file(folder / kMetrics),
          "{} has no {}. Name a run's output_dir, and not one of its checkpoints.", folder.string(),
          kMetrics);
  RunFiles run;
  read_metrics(folder / kMetrics, run);
  read_samples(folder / "completions.jsonl", run);
  if (!fs::exists(folder / kRecord)) {
    run.notices.push_back(
        formatted("{} has no {}, so its options, data and versions are not known.", folder.string(),
                  kRecord));
    return run;
  }
  const Fields record = Fields::read(folder / kRecord);
  if (record.size("format_version") > kRecordVersion)
    record.fail("format_version", "is from a later release. Upgrade Burnish");
  run.record = record.json();
  return run;
}

const std::vector<Point>& RunFiles::points(const std::string& metric) const {
  static const std::vector<Point> kNone;
  const auto found = metrics.find(metric);
  return found != metrics.end() ? found->second : kNone;
}

std::optional<double> RunFiles::last(const std::string& metric) const {
  const std::vector<Point>& all = points(metric);
  return all.empty() ? std::nullopt : std::optional(all.back().value);
}

const Json& RunFiles::recorded(const std::string& path) const {
  static const Json kNull;
  const Json::json_pointer pointer(path);
  return record.contains(pointer) ? record.at(pointer) : kNull;
}

std::vector<RunFiles> read_runs(const std::vector<fs::path>& folders) {
  std::vector<RunFiles> runs;
  std::vector<fs::path> whole;
  for (const fs::path& folder : folders) {
    runs.push_back(RunFiles::read(folder));
    require(std::ranges::count(whole, fs::canonical(folder)) == 0,
            "{} is named twice. Name each run once.", folder.string());
    whole.push_back(fs::canonical(folder));
  }
  for (size_t i = 0; i < runs.size(); ++i) {
    for (int64_t parts = 1;; ++parts) {
      runs[i].name = end_of(whole[i], parts);
      const auto is_alike = [&](const fs::path& other) {
        return end_of(other, parts) == runs[i].name;
      };
      if (std::ranges::count_if(whole, is_alike) == 1) break;
    }
  }
  return runs;
}

std::string text_of(const Json& value) {
  return value.is_string() ? value.get<std::string>()
                           : value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace burnish::report
