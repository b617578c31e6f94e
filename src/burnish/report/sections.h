#pragma once

#include <span>

#include "burnish/report/run_files.h"

/// The parts of a report. One that has nothing to show is empty.
namespace burnish::report {

using Runs = std::span<const RunFiles>;

/// A prompt, and what each run's model answers to it. A run with no model has no answer.
using Answers = std::vector<std::pair<std::string, std::vector<std::optional<std::string>>>>;

Html summary_of(Runs runs);
Html curves_of(Runs runs);
Html time_of(Runs runs);
Html data_of(Runs runs);
Html samples_of(Runs runs, const Answers& answers);
Html options_of(Runs runs);
Html versions_of(Runs runs);

/// A table with a column for each run, and a row for each name that `cell` has a value for.
Html side_by_side(Runs runs, const std::vector<std::string>& names,
                  const std::function<Html(const RunFiles&, const std::string& name)>& cell);
Html in_a_grid(const Html& figures);
Html folded(const std::string& title, const Html& inner);

}  // namespace burnish::report
