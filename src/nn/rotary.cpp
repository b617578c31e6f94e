#include "burnish/nn/rotary.h"

#include <cmath>
#include <complex>

namespace burnish::nn {

std::vector<float> Rotary::angles(std::span<const int64_t> positions,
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
      turns[pair] = fresh ? std::polar(amplitude, rates[pair] * static_cast<double>(position))
                          : turns[pair] * steps[pair];
    }
    for (const auto& turn : turns) angles.push_back(static_cast<float>(turn.real()));
    for (const auto& turn : turns) angles.push_back(static_cast<float>(turn.imag()));
  }
  return angles;
}

}  // namespace burnish::nn
