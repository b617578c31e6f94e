#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>

namespace burnish {

/// Invalid user input: a file, row or option. The message names the location and the fix.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A failure after the run has started.
class RunError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

std::string vformatted(fmt::string_view pattern, fmt::format_args args);

/// fmt::format, type-erased so that the formatting code is compiled only once.
template <class... Args>
std::string formatted(fmt::format_string<const Args&...> pattern, const Args&... args) {
  return vformatted(pattern.str, fmt::make_format_args(args...));
}

template <class... Args>
[[noreturn]] void reject(fmt::format_string<const Args&...> message, const Args&... args) {
  throw InputError(formatted(message, args...));
}

/// Throws InputError unless the condition holds. For validating user input.
template <class... Args>
void require(bool condition, fmt::format_string<const Args&...> message, const Args&... args) {
  if (!condition) reject(message, args...);
}

template <class... Args>
[[noreturn]] void throw_invalid_argument(fmt::format_string<const Args&...> message,
                                         const Args&... args) {
  throw std::invalid_argument(formatted(message, args...));
}

/// Throws std::invalid_argument unless the condition holds. For API preconditions, such as an op's
/// shapes.
template <class... Args>
void expect(bool condition, fmt::format_string<const Args&...> message, const Args&... args) {
  if (!condition) throw_invalid_argument(message, args...);
}

/// The items of a list, with `separator` between them.
std::string joined(std::span<const std::string> items, std::string_view separator = ", ");
/// Sizes or strides, as "[2, 3]".
std::string format_shape(std::span<const int64_t> sizes);

}  // namespace burnish
