#include "burnish/nn/attention/rotary.h"

#include <algorithm>
#include <cmath>
#include <complex>

namespace burnish::nn {

std::vector<float> Rotary::cos_sin(std::span<const int64_t> positions,
                                   std::span<const int64_t> lengths) const {
  // A position's turn is the last one's times a fixed step, which is far cheaper than a sine. It is
  // worked out afresh now and then, so that rounding cannot build up.
  constexpr int64_t kFreshEvery = 256;
  std::vector<float> angles;
  std::vector<double> rates;
  std::vector<std::complex<double>> steps;
  std::vector<std::complex<double>> turns;
  for (size_t token = 0; token < positions.size(); ++token) {
    const bool new_length = token == 0 || lengths[token] != lengths[token - 1];
    if (new_length) {
      rates = frequencies(lengths[token]);
      steps.clear();
      for (const double rate : rates) steps.push_back(std::polar(1.0, rate));
      turns.resize(rates.size());
      angles.reserve(positions.size() * 2 * rates.size());
    }
    const int64_t position = positions[token];
    const bool fresh =
        new_length || position != positions[token - 1] + 1 || position % kFreshEvery == 0;
    for (size_t pair = 0; pair < rates.size(); ++pair) {
      turns[pair] = fresh
                        ? std::polar(attention_factor, rates[pair] * static_cast<double>(position))
                        : turns[pair] * steps[pair];
    }
    for (const auto& turn : turns) angles.push_back(static_cast<float>(turn.real()));
    for (const auto& turn : turns) angles.push_back(static_cast<float>(turn.imag()));
  }
  return angles;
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
