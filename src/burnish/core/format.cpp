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

std::string in_thousands(double value, std::initializer_list<std::string_view> units) {
  const std::string_view* unit = units.begin();
  for (; unit + 1 != units.end() && std::abs(value) >= 999.5; ++unit) value /= 1000;
  return three_digits(value, *unit);
}

}  // namespace

std::string format_bytes(double bytes) {
  return in_thousands(bytes, {" B", " kB", " MB", " GB", " TB"});
}

std::string format_flops(double operations_a_second) {
  return in_thousands(operations_a_second / 1e9, {" GFLOP/s", " TFLOP/s"});
}

std::string format_count(double count) { return in_thousands(count, {"", "k", "M", "B", "T"}); }

std::string format_duration(double seconds) {
  if (seconds < 120) return in_thousands(seconds * 1e6, {" µs", " ms", " s"});
  if (seconds < 7200) return three_digits(seconds / 60, " min");
  return seconds < 172800 ? three_digits(seconds / 3600, " h")
                          : three_digits(seconds / 86400, " days");
}

std::string labeled_line(std::string_view label, std::string_view text) {
  constexpr size_t kIndent = 12;
  constexpr size_t kRoom = 100 - kIndent;
  std::string lines;
  do {
    size_t end = text.size() > kRoom ? text.rfind(' ', kRoom) : text.size();
    if (end == std::string_view::npos) end = std::min(text.find(' '), text.size());
    lines += formatted("{:<{}}{}\n", std::exchange(label, ""), kIndent, text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
  } while (!text.empty());
  return lines;
}

}  // namespace burnish
