#include "burnish/core/error.h"

#include <fmt/ranges.h>

namespace burnish {

std::string formatted_with(fmt::string_view pattern, fmt::format_args args) {
  return fmt::vformat(pattern, args);
}

std::string joined(std::span<const std::string> items, std::string_view separator) {
  return fmt::format("{}", fmt::join(items, separator));
}

std::string listed(std::span<const int64_t> sizes) { return fmt::format("{}", sizes); }

}  // namespace burnish
