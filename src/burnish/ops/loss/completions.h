#pragma once

#include <vector>

#include "burnish/ops/runtime/tensor.h"

namespace burnish::ops {

/// Maps the tokens of concatenated completions to their completions.
struct Completions {
  Tensor lengths;      // int64 [completions]
  Tensor segment_ids;  // int64 [tokens]

  static Completions from_lengths(const std::vector<int64_t>& lengths, at::Device device);

  /// Segment reductions from tokens to completions, and the broadcast back.
  [[nodiscard]] Tensor sum(const Tensor& per_token) const;
  [[nodiscard]] Tensor mean(const Tensor& per_token) const;
  [[nodiscard]] Tensor broadcast(const Tensor& per_completion) const;
  /// Each token's position in its completion, from 0.
  [[nodiscard]] Tensor positions() const;
};

}  // namespace burnish::ops
