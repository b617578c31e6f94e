#include "burnish/nn/attention/rotary.h"

#include <algorithm>
#include <cmath>
#include <complex>

namespace burnish::nn {

std::vector<float> Rotary::cos_sin(std::span<const int64_t> positions,
                                   std::span<const int64_t> lengths) const {
  // Each rotation is the previous position's times a fixed step, which is far cheaper than a sine.
  // It is recomputed exactly at intervals, so that rounding error cannot accumulate.
  constexpr int64_t kExactEvery = 256;
  std::vector<float> result;
  std::vector<double> inv_freq;
  std::vector<std::complex<double>> steps;
  std::vector<std::complex<double>> rotations;
  for (size_t token = 0; token < positions.size(); ++token) {
    const bool new_length = token == 0 || lengths[token] != lengths[token - 1];
    if (new_length) {
      inv_freq = frequencies(lengths[token]);
      steps.clear();
      for (const double frequency : inv_freq) steps.push_back(std::polar(1.0, frequency));
      rotations.resize(inv_freq.size());
      result.reserve(positions.size() * 2 * inv_freq.size());
    }
    const int64_t position = positions[token];
    const bool exact =
        new_length || position != positions[token - 1] + 1 || position % kExactEvery == 0;
    for (size_t pair = 0; pair < inv_freq.size(); ++pair) {
      rotations[pair] =
          exact ? std::polar(attention_factor, inv_freq[pair] * static_cast<double>(position))
                : rotations[pair] * steps[pair];
    }
    for (const auto& rotation : rotations) result.push_back(static_cast<float>(rotation.real()));
    for (const auto& rotation : rotations) result.push_back(static_cast<float>(rotation.imag()));
  }
  return result;
}

std::vector<float> Rotary::cos_sin_at(std::span<const Point> points,
                                      std::span<const int64_t> lengths) const {
  std::vector<float> all;
  all.reserve(points.size() * 2 * mrope_axes.size());
  for (size_t first = 0, end = 0; first < points.size(); first = end) {
    std::vector<int64_t> used;
    for (; end < points.size() && lengths[end] == lengths[first]; ++end)
      used.insert(used.end(), points[end].begin(), points[end].end());
    std::ranges::sort(used);
    used.erase(std::ranges::unique(used).begin(), used.end());
    const std::vector<float> table = cos_sin(used, std::vector(used.size(), lengths[first]));
    for (const Point& point : points.subspan(first, end - first)) {
      Point rows{};
      for (size_t axis = 0; axis < rows.size(); ++axis)
        rows.at(axis) = std::ranges::lower_bound(used, point.at(axis)) - used.begin();
      for (size_t i = 0; i < 2 * mrope_axes.size(); ++i)
        all.push_back(
            table[rows.at(mrope_axes[i % mrope_axes.size()]) * 2 * mrope_axes.size() + i]);
    }
  }
  return all;
}

}  // namespace burnish::nn
