// The sections that come from a run's record and its samples.

#include <algorithm>

#include "burnish/core/error.h"
#include "burnish/report/sections.h"

namespace burnish::report {
namespace {

/// Null for anything that lacks it.
Json member(const Json& object, const std::string& key) {
  return object.is_object() ? object.value(key, Json()) : Json();
}

/// The keys that any run has in one part of its record, and whose values are no lists of rows.
std::vector<std::string> keys_in(Runs runs, const std::string& part) {
  std::vector<std::string> keys;
  for (const RunFiles& run : runs) {
    if (!run.recorded(part).is_object()) continue;
    for (const auto& [key, value] : run.recorded(part).items()) {
      if (key != "histogram" && std::ranges::count(keys, key) == 0) keys.push_back(key);
    }
  }
  return keys;
}

Html part_of(Runs runs, const std::string& part, const std::vector<std::string>& keys) {
  return side_by_side(runs, keys, [&](const RunFiles& run, const std::string& key) {
    const Json& own = run.recorded(part);
    return own.contains(key) ? text_of(own.at(key)) : "";
  });
}

Html part_of(Runs runs, const std::string& part) {
  return part_of(runs, part, keys_in(runs, part));
}

/// A chat as its turns, and anything else as it is.
Html spoken(const Json& prompt) {
  if (!prompt.is_array()) return Html::tag("pre", text_of(prompt));
  Html turns;
  for (const Json& turn : prompt) {
    turns += turn.contains("role") ? Html::tag("b", text_of(turn.at("role")) + ": ") +
                                         text_of(member(turn, "content"))
                                   : Html(text_of(turn));
    turns += "\n";
  }
  return Html::tag("pre", turns);
}

Html completions_of(const RunFiles& run) {
  if (run.samples.empty()) return {};
  std::vector<std::vector<Html>> rows{{"step", "prompt", "completion", "rewards"}};
  for (const Json& sample : run.samples) {
    std::string rewards;
    const Json given = member(sample, "rewards");
    for (const auto& [name, value] : given.items())
      rewards += formatted("{}: {}\n", name,
                           value.is_number() ? number_text(value.get<double>()) : text_of(value));
    rows.push_back({text_of(sample.at("step")), spoken(member(sample, "prompt")),
                    spoken(member(sample, "completion")), Html::tag("pre", rewards)});
  }
  return Html::tag("h3", run.name + ": its first and last completions") + table(rows);
}

}  // namespace

Html data_of(Runs runs) {
  Html figures;
  for (size_t i = 0; i < runs.size(); ++i) {
    std::vector<Bar> bars;
    for (const Json& bar : runs[i].recorded("/data/histogram")) {
      const Json rows = member(bar, "rows");
      if (!rows.is_number()) continue;
      bars.push_back(
          {formatted("{} to {}", text_of(member(bar, "from")), text_of(member(bar, "to"))),
           rows.get<double>(), text_of(rows), i});
    }
    figures += bar_chart(runs[i].name + ": rows by their tokens", bars);
  }
  return part_of(runs, "/data") + in_a_grid(figures);
}

Html samples_of(Runs runs, const Answers& answers) {
  Html all;
  if (!answers.empty()) {
    std::vector<std::vector<Html>> rows{{"prompt"}};
    for (size_t i = 0; i < runs.size(); ++i) rows[0].push_back(keyed(runs[i].name, i));
    for (const auto& [prompt, each] : answers) {
      std::vector<Html>& row = rows.emplace_back(1, Html::tag("pre", prompt));
      for (const auto& answer : each)
        row.push_back(answer ? Html::tag("pre", *answer) : Html::tag("em", "no final model"));
    }
    all += table(rows);
  }
  for (const RunFiles& run : runs) all += completions_of(run);
  return all.empty()
             ? Html::tag(
                   "p",
                   "None were logged. Give the report a --prompt to see what each model answers.")
             : all;
}

Html options_of(Runs runs) {
  const std::vector<std::string> all = keys_in(runs, "/options");
  std::vector<std::string> chosen;
  std::ranges::copy_if(all, std::back_inserter(chosen), [&](const std::string& key) {
    return std::ranges::any_of(runs, [&](const RunFiles& run) {
      const Json& changed = run.recorded("/changed_options");
      return std::ranges::count(changed, Json(key)) > 0 ||
             (run.recorded("/options").contains(key) &&
              runs[0].recorded("/options").contains(key) &&
              run.recorded("/options").at(key) != runs[0].recorded("/options").at(key));
    });
  });
  return part_of(runs, "/options", chosen) +
         folded("All options, with the defaults", part_of(runs, "/options", all)) +
         folded("The adapter's config", part_of(runs, "/adapter")) +
         folded("The model's config", part_of(runs, "/model/config")) +
         folded("The memory plan", part_of(runs, "/plan"));
}

Html versions_of(Runs runs) { return part_of(runs, "/versions") + part_of(runs, "/machine"); }

}  // namespace burnish::report
