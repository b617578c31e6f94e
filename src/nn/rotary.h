#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

namespace burnish::nn {

/// A model's rotary position embedding.
struct Rotary {
  /// Radians a position for each pair of a head's elements, in a document of the given length.
  std::function<std::vector<double>(int64_t length)> frequencies;
  double amplitude = 1;

  /// [tokens, head_dim]: cosines, then sines. Angles are worked out in fp64, since in a narrower
  /// type distant positions would run together.
  [[nodiscard]] std::vector<float> angles(std::span<const int64_t> positions,
                                          std::span<const int64_t> lengths) const;
};

}  // namespace burnish::nn
