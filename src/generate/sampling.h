#pragma once

#include <cstdint>
#include <span>

namespace burnish::generate {

/// Applied in transformers' order: penalty, temperature, top-k, top-p, min-p.
struct Sampling {
  double temperature = 0;  // 0 is greedy
  int64_t top_k = 0;       // 0 is off
  double top_p = 1;
  double min_p = 0;
  double repetition_penalty = 1;
};

/// Picks a token, given a draw that is uniform in [0, 1). The logits are overwritten.
int32_t sample(std::span<float> logits, std::span<const int32_t> history, const Sampling& sampling,
               double draw);

}  // namespace burnish::generate
