#include "burnish/report/page.h"

#include <algorithm>
#include <fstream>

#include "burnish/core/error.h"
#include "burnish/report/sections.h"
#include "burnish/store/files.h"

namespace burnish::report {
namespace {

constexpr const char* kSignature = R"(<!DOCTYPE html><html lang="en" data-generator="burnish">)";

constexpr const char* kHead = R"(
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; --ink: #1c2128; --faint: #5c6570; --rule: #d9dee4; --paper: #fff; }
@media (prefers-color-scheme: dark) {
  :root { --ink: #e2e6ea; --faint: #9aa4af; --rule: #363d46; --paper: #14181d; }
}
.c0 { --c: #1f7fc4; } .c1 { --c: #d5600f; } .c2 { --c: #0f9d73; } .c3 { --c: #c766a2; }
.c4 { --c: #c99700; } .c5 { --c: #56b4e9; } .c6 { --c: #8567d6; } .c7 { --c: #85898f; }
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper);
       max-width: 1240px; margin: 0 auto; padding: 8px 20px 60px; }
h1 { font-size: 24px; overflow-wrap: anywhere; }
h2 { font-size: 19px; margin-top: 36px; }
h3, figcaption { font-size: 15px; font-weight: 600; overflow-wrap: anywhere; }
nav a { color: var(--faint); margin-right: 16px; display: inline-block; }
.notice { border-left: 3px solid #c99700; padding-left: 10px; overflow-wrap: anywhere; }
.wide { overflow-x: auto; margin: 12px 0; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { text-align: left; vertical-align: top; padding: 4px 24px 4px 0; max-width: 480px;
         border-bottom: 1px solid var(--rule); overflow-wrap: break-word; }
th[scope=row] { font-weight: 400; color: var(--faint); }
pre { margin: 0; font: 13px/1.45 ui-monospace, monospace; white-space: pre-wrap; min-width: 140px;
      max-height: 260px; overflow: auto; overflow-wrap: anywhere; }
summary { cursor: pointer; margin: 10px 0; color: var(--faint); }
.grid { display: grid; gap: 18px 28px; grid-template-columns: repeat(auto-fill, minmax(min(340px, 100%), 1fr)); }
figure, figure p { margin: 0; }
svg { width: 100%; display: block; }
svg line { stroke: var(--rule); }
svg text { font-size: 13px; fill: var(--faint); text-anchor: middle; }
svg .value { text-anchor: end; dominant-baseline: middle; }
polyline { fill: none; stroke: var(--c); stroke-width: 1.8; stroke-linejoin: round; }
.dashed polyline { stroke-dasharray: 5 4; }
circle, polygon { fill: var(--c); }
polygon { opacity: .2; }
svg rect { fill: var(--ink); opacity: 0; }
svg rect:hover { opacity: .08; }
figure .key { font-size: 13px; margin-right: 14px; display: inline-block; overflow-wrap: anywhere; }
.key::before { content: ""; display: inline-block; width: 16px; margin: 0 6px 4px 0;
               border-top: 3px solid var(--c); }
.key.dashed::before { border-top-style: dotted; }
.bars { display: grid; grid-template-columns: auto 1fr auto; gap: 3px 10px; align-items: center;
        font-size: 13px; margin-top: 6px; }
.bars i { display: block; height: 12px; background: var(--c); print-color-adjust: exact; }
</style>
)";

bool is_a_report(const std::filesystem::path& page) {
  std::string first;
  std::ifstream stream(page);
  return std::getline(stream, first) && first == kSignature;
}

Html body_of(Runs runs, const Answers& answers, const std::vector<std::string>& notices) {
  const std::vector<std::pair<const char*, Html>> sections{{"Summary", summary_of(runs)},
                                                           {"Curves", curves_of(runs)},
                                                           {"Time", time_of(runs)},
                                                           {"Data", data_of(runs)},
                                                           {"Samples", samples_of(runs, answers)},
                                                           {"Options", options_of(runs)},
                                                           {"Versions", versions_of(runs)}};
  Html links;
  Html body;
  for (const std::string& notice : notices) body += Html::tag("p", notice, {{"class", "notice"}});
  for (const auto& [title, inner] : sections) {
    if (inner.empty()) continue;
    links += Html::tag("a", title, {{"href", formatted("#{}", title)}});
    body += Html::tag("section", Html::tag("h2", title) + inner, {{"id", title}}) + "\n";
  }
  return Html::tag("nav", links) + body;
}

}  // namespace

Html side_by_side(Runs runs, const std::vector<std::string>& names,
                  const std::function<Html(const RunFiles&, const std::string&)>& cell) {
  std::vector<std::vector<Html>> rows;
  for (const std::string& name : names) {
    std::vector<Html> row{name};
    for (const RunFiles& run : runs) row.push_back(cell(run, name));
    if (!std::ranges::all_of(std::span(row).subspan(1), &Html::empty)) rows.push_back(row);
  }
  if (rows.empty()) return {};
  if (runs.size() == 1) return table(rows, false);
  std::vector<Html> heads(1);
  for (size_t i = 0; i < runs.size(); ++i) heads.push_back(keyed(runs[i].name, i));
  rows.insert(rows.begin(), heads);
  return table(rows);
}

Html in_a_grid(const Html& figures) {
  return figures.empty() ? figures : Html::tag("div", figures, {{"class", "grid"}});
}

Html folded(const std::string& title, const Html& inner) {
  return inner.empty() ? inner : Html::tag("details", Html::tag("summary", title) + inner);
}

std::vector<std::string> write_page(const std::vector<std::filesystem::path>& folders,
                                    const Answers& answers, const std::filesystem::path& page) {
  const std::vector<RunFiles> runs = read_runs(folders);
  require(!std::filesystem::exists(page) || is_a_report(page),
          "{} exists, and is not a report. Choose another file with --output.", page.string());
  const std::filesystem::path folder = std::filesystem::absolute(page).parent_path();
  try {
    store::require_writable(folder);
  } catch (const InputError&) {
    reject("{} cannot be written. Choose another file with --output.", page.string());
  }
  std::vector<std::string> names;
  std::vector<std::string> notices;
  for (const RunFiles& run : runs) {
    names.push_back(run.name);
    notices.insert(notices.end(), run.notices.begin(), run.notices.end());
  }
  const Html all =
      Html::literal(kSignature) + Html::literal(kHead) +
      Html::tag("title", "Burnish: " + joined(names)) +
      Html::tag("body", Html::tag("h1", joined(names)) + body_of(runs, answers, notices)) +
      Html::literal("</html>\n");
  store::write_files(folder, {{page.filename().string(), all.markup()}});
  return notices;
}

}  // namespace burnish::report
