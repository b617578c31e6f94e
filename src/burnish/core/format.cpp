#include "burnish/core/format.h"

#include <cmath>
#include <initializer_list>
#include <utility>

#include "burnish/core/error.h"

namespace burnish {
namespace {

std::string three_digits(double value, std::string_view unit) {
  return std::abs(value) < 999.5 ? formatted("{:.3g}{}", value, unit)
                                 : formatted("{:.0f}{}", value, unit);
}

std::string with_si_prefix(double value, std::initializer_list<std::string_view> units) {
  const std::string_view* unit = units.begin();
  for (; unit + 1 != units.end() && std::abs(value) >= 999.5; ++unit) value /= 1000;
  return three_digits(value, *unit);
}

}  // namespace

std::string format_bytes(double bytes) {
  return with_si_prefix(bytes, {" B", " kB", " MB", " GB", " TB"});
}

std::string format_flops(double flops_per_second) {
  return with_si_prefix(flops_per_second / 1e9, {" GFLOP/s", " TFLOP/s"});
}

std::string format_count(double count) { return with_si_prefix(count, {"", "k", "M", "B", "T"}); }

std::string format_duration(double seconds) {
  if (seconds < 120) return with_si_prefix(seconds * 1e6, {" µs", " ms", " s"});
  if (seconds < 7200) return three_digits(seconds / 60, " min");
  return seconds < 172800 ? three_digits(seconds / 3600, " h")
                          : three_digits(seconds / 86400, " days");
}

std::string labeled_line(std::string_view label, std::string_view text) {
  constexpr size_t kIndent = 12;
  constexpr size_t kTextColumns = 100 - kIndent;
  std::string lines;
  do {
    size_t end = text.size() > kTextColumns ? text.rfind(' ', kTextColumns) : text.size();
    if (end == std::string_view::npos) end = std::min(text.find(' '), text.size());
    lines += formatted("{:<{}}{}\n", std::exchange(label, ""), kIndent, text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
  } while (!text.empty());
  return lines;
}

}  // namespace burnish
