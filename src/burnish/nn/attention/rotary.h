#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

namespace burnish::nn {

/// A model's rotary position embedding.
struct Rotary {
  /// Radians a position for each pair of a head's elements, in a document of the given length.
  std::function<std::vector<double>(int64_t length)> frequencies;
  double attention_factor = 1;
  // To write the config back: the kind of layer that it is for, if not all, and its fields as JSON.
  // With none, the config stays as it is.
  std::string layer_type;
  std::string rope_parameters;
  std::vector<uint8_t> mrope_axes;  // if set: the axis of a point that each pair turns with

  using Point = std::array<int64_t, 3>;

  /// [tokens, 2 * pairs]: cosines, then sines. Angles are worked out in fp64, since in a narrower
  /// type distant positions would run together.
  [[nodiscard]] std::vector<float> cos_sin(std::span<const int64_t> positions,
                                           std::span<const int64_t> lengths) const;
  /// The same for points, none of whose coordinates is negative.
  [[nodiscard]] std::vector<float> cos_sin_at(std::span<const Point> points,
                                              std::span<const int64_t> lengths) const;
};

}  // namespace burnish::nn
