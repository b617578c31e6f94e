#pragma once

#include <vector>

#include "burnish/ops/runtime/tensor.h"

namespace burnish::ops {

/// Which answer each token belongs to, where the answers' tokens lie end to end.
struct Completions {
  Tensor lengths;      // int64 [answers]
  Tensor segment_ids;  // int64 [tokens]

  static Completions from_lengths(const std::vector<int64_t>& lengths, at::Device device);

  /// From one value a token to one an answer, and back.
  [[nodiscard]] Tensor sum(const Tensor& per_token) const;
  [[nodiscard]] Tensor mean(const Tensor& per_token) const;
  [[nodiscard]] Tensor broadcast(const Tensor& per_answer) const;
  /// Each token's place in its answer, from 0.
  [[nodiscard]] Tensor positions() const;
};

}  // namespace burnish::ops
