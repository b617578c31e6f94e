#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

namespace burnish::nn {

/// Rotary position embedding (RoPE; Su et al., 2021), with any scaling already applied.
struct Rotary {
  /// The inverse frequencies, one per pair of features, for a document of the given length.
  std::function<std::vector<double>(int64_t length)> frequencies;
  double attention_factor = 1;
  // For writing the config back: the layer type that it applies to (empty for all), and its fields
  // as JSON. If those are empty, the config is left unchanged.
  std::string layer_type;
  std::string rope_parameters;
  std::vector<uint8_t> mrope_axes;  // for multimodal RoPE: the axis that rotates each pair

  using Point = std::array<int64_t, 3>;

  /// [tokens, 2 * pairs]: cosines, then sines. Angles are computed in fp64, since lower precision
  /// cannot tell distant positions apart.
  [[nodiscard]] std::vector<float> cos_sin(std::span<const int64_t> positions,
                                           std::span<const int64_t> lengths) const;
  /// The same for multimodal positions. No coordinate may be negative.
  [[nodiscard]] std::vector<float> cos_sin_at(std::span<const Point> points,
                                              std::span<const int64_t> lengths) const;
};

}  // namespace burnish::nn
