// The sections that come from metrics.jsonl.

#include <algorithm>
#include <set>

#include "burnish/core/error.h"
#include "burnish/core/format.h"
#include "burnish/ops/runtime/profiling.h"
#include "burnish/report/sections.h"

namespace burnish::report {
namespace {

struct Plot {
  std::string title;
  std::string metric;
  Show show = number_text;
  bool from_zero = false;
};

Html plotted(Runs runs, const Plot& plot) {
  std::vector<Curve> curves;
  for (size_t i = 0; i < runs.size(); ++i) {
    const std::string name = runs.size() > 1 ? runs[i].name : "";
    curves.push_back({name.empty() ? "training" : name, i, false, runs[i].points(plot.metric)});
    curves.push_back({name.empty() ? "evaluation" : name + ", evaluation", runs.size() > 1 ? i : 1,
                      true, runs[i].points("eval_" + plot.metric)});
  }
  return line_chart(plot.title, curves, plot.show, plot.from_zero);
}

/// Over the steps, though a line of the log may stand for more or fewer of them.
double mean_of(const std::vector<Point>& points) {
  double sum = 0;
  double before = 0;
  for (const auto [step, value] : points) sum += value * (step - std::exchange(before, step));
  return before > 0 ? sum / before : 0;
}

Html summary_cell(const RunFiles& run, const std::string& name) {
  const auto last = [&](const char* metric, Show show = number_text) {
    const auto value = run.last(metric);
    return value ? show(*value) : "";
  };
  const auto recorded = [&](const char* path) {
    return run.recorded(path).is_null() ? "" : text_of(run.recorded(path));
  };
  const std::string planned = recorded("/plan/total_steps");
  std::vector<Point> speeds = run.points("tokens_per_second");
  std::ranges::sort(speeds, {}, &Point::value);
  const std::vector<Point>& peaks = run.points("peak_memory_bytes");
  const double seconds = mean_of(run.points("step_seconds")) * run.last("step").value_or(0);
  const std::map<std::string, std::string> cells{
      {"method", recorded("/method")},
      {"model", recorded("/model/name")},
      {"last logged step", formatted("{:.0f}{}", run.last("step").value_or(0),
                                     planned.empty() ? "" : " of " + planned)},
      {"loss", last("loss")},
      {"evaluation loss", last("eval_loss")},
      {"reward", last("reward")},
      {"tokens", last("num_tokens", format_count)},
      {"time in updates", seconds > 0 ? format_duration(seconds) : ""},
      {"median tokens a second",
       speeds.empty() ? "" : format_count(speeds[speeds.size() / 2].value)},
      {"peak memory",
       peaks.empty() ? "" : format_bytes(std::ranges::max(peaks, {}, &Point::value).value)}};
  return cells.at(name);
}

}  // namespace

Html summary_of(Runs runs) {
  return side_by_side(runs,
                      {"method", "model", "last logged step", "loss", "evaluation loss", "reward",
                       "tokens", "time in updates", "median tokens a second", "peak memory"},
                      summary_cell);
}

Html curves_of(Runs runs) {
  std::set<std::string> names;
  for (const RunFiles& run : runs) {
    for (const auto& [name, points] : run.metrics)
      names.insert(name.starts_with("eval_") ? name.substr(5) : name);
  }
  std::vector<Plot> plots{{"Loss", "loss"}, {"Reward", "reward"}};
  for (const std::string& name : names) {
    if (name.starts_with("rewards/") && !name.ends_with("/std") && name != "rewards/missing")
      plots.push_back({name, name});
  }
  plots.insert(plots.end(), {{"Learning rate", "learning_rate"},
                             {"Gradient norm", "grad_norm"},
                             {"Tokens a second", "tokens_per_second", format_count, true},
                             {"Peak memory", "peak_memory_bytes", format_bytes, true}});
  Html chief;
  for (const Plot& plot : plots) {
    chief += plotted(runs, plot);
    names.erase(plot.metric);
  }
  Html others;
  for (const std::string& name : names) {
    if (name != "step" && name != "epoch" && name != "num_tokens")
      others +=
          plotted(runs, {name, name, name.ends_with("_seconds") ? format_duration : number_text});
  }
  return in_a_grid(chief) + folded("All other metrics", in_a_grid(others));
}

Html time_of(Runs runs) {
  Html figures;
  for (size_t i = 0; i < runs.size(); ++i) {
    const RunFiles& run = runs[i];
    const double whole = mean_of(run.points("step_seconds"));
    if (whole <= 0) continue;
    std::vector<Bar> bars;
    const auto add = [&](const std::string& label, double seconds) {
      if (seconds >= 0.0005 * whole)
        bars.push_back({label, seconds,
                        formatted("{}, {:.0f}%", format_duration(seconds), 100 * seconds / whole),
                        i});
    };
    double rest = whole;
    for (const char* phase : ops::kPhaseNames) {
      const double seconds = mean_of(run.points(formatted("{}_seconds", phase)));
      add(phase, seconds);
      rest -= seconds;
    }
    add("all else", rest);
    add("of these, waiting for ranks", mean_of(run.points("communication_wait_seconds")));
    add("of these, waiting for stages", whole * mean_of(run.points("pipeline_idle_share")));
    figures += bar_chart(formatted("{}: {} an update", run.name, format_duration(whole)), bars);
  }
  return in_a_grid(figures);
}

}  // namespace burnish::report
