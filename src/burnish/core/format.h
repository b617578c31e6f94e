#pragma once

#include <string>
#include <string_view>

/// Figures as people read them, to about three digits.
namespace burnish {

/// Such as "1.25 GB". A kilobyte is 1,000 bytes.
std::string format_bytes(double bytes);
/// Such as "412 GFLOP/s".
std::string format_flops(double operations_a_second);
/// Such as "8.03B".
std::string format_count(double count);
/// Such as "35.2 ms" or "3.7 days".
std::string format_duration(double seconds);

/// A line with its label in a column to the left, broken between words where it is long.
std::string labeled_line(std::string_view label, std::string_view text);

}  // namespace burnish
