#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace burnish::report {

/// Writes one HTML page about some runs, which loads nothing and runs no script. `answers` has
/// prompts, each with every run's answer. It replaces no file but an earlier report. Returns what
/// the user should know.
std::vector<std::string> write_page(
    const std::vector<std::filesystem::path>& folders,
    const std::vector<std::pair<std::string, std::vector<std::optional<std::string>>>>& answers,
    const std::filesystem::path& page);

}  // namespace burnish::report
