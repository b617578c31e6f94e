#pragma once

#include <string>
#include <string_view>

/// Human-readable quantities, to about three significant digits.
namespace burnish {

/// Such as "1.25 GB". A kilobyte is 1,000 bytes.
std::string format_bytes(double bytes);
/// Such as "412 GFLOP/s".
std::string format_flops(double flops_per_second);
/// Such as "8.03B".
std::string format_count(double count);
/// Such as "35.2 ms" or "3.7 days".
std::string format_duration(double seconds);

/// A label in a fixed left column, followed by word-wrapped text.
std::string labeled_line(std::string_view label, std::string_view text);

}  // namespace burnish
