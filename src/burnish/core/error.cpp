#include "burnish/core/error.h"

#include <fmt/ranges.h>

namespace burnish {

std::string vformatted(fmt::string_view pattern, fmt::format_args args) {
  return fmt::vformat(pattern, args);
}

std::string joined(std::span<const std::string> items, std::string_view separator) {
  return fmt::format("{}", fmt::join(items, separator));
}

std::string format_shape(std::span<const int64_t> sizes) { return fmt::format("{}", sizes); }

}  // namespace burnish
