#pragma once

#include <algorithm>
#include <cstdint>

namespace burnish::optim {

struct LossScaleOptions {
  double initial = 65536;
  double min_scale = 1;
  double max_scale = 0x1p64;
  int64_t growth_interval = 1000;  // steps without overflow after which the scale doubles
};

/// Dynamic loss scaling, which keeps fp16 gradients from underflowing.
struct LossScale {
  double value = 1;
  int64_t steps_since_overflow = 0;

  /// Halves the scale after an overflow. Returns false if it is already at its minimum.
  bool back_off(const LossScaleOptions& options) {
    if (value <= options.min_scale) return false;
    *this = {std::max(value / 2, options.min_scale)};
    return true;
  }

  void record_step(const LossScaleOptions& options) {
    if (++steps_since_overflow >= options.growth_interval)
      *this = {std::min(value * 2, options.max_scale)};
  }
};

}  // namespace burnish::optim
