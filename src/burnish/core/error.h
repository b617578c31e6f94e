#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>

namespace burnish {

/// A file, row or option is wrong. The message names the place and the mend.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A run that had started could not go on.
class RunError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

std::string vformatted(fmt::string_view pattern, fmt::format_args args);

/// fmt::format, with the formatting itself compiled once and not in every file.
template <class... Args>
std::string formatted(fmt::format_string<const Args&...> pattern, const Args&... args) {
  return vformatted(pattern.str, fmt::make_format_args(args...));
}

template <class... Args>
[[noreturn]] void reject(fmt::format_string<const Args&...> message, const Args&... args) {
  throw InputError(formatted(message, args...));
}

/// Checks users' input.
template <class... Args>
void require(bool holds, fmt::format_string<const Args&...> message, const Args&... args) {
  if (!holds) reject(message, args...);
}

template <class... Args>
[[noreturn]] void throw_invalid_argument(fmt::format_string<const Args&...> message,
                                         const Args&... args) {
  throw std::invalid_argument(formatted(message, args...));
}

/// Checks a caller's side of a contract, such as an op's shapes.
template <class... Args>
void expect(bool holds, fmt::format_string<const Args&...> message, const Args&... args) {
  if (!holds) throw_invalid_argument(message, args...);
}

/// The items of a list, with `separator` between them.
std::string joined(std::span<const std::string> items, std::string_view separator = ", ");
/// Sizes or strides, as "[2, 3]".
std::string format_shape(std::span<const int64_t> sizes);

}  // namespace burnish
