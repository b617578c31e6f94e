#pragma once

#include <vector>

#include "burnish/ops/runtime/tensor.h"

namespace burnish::ops {

/// Where recurrent ops start afresh in a run of tokens.
struct Documents {
  std::vector<int64_t> starts;  // and last, the number of tokens
  Tensor positions;             // int64, on the device

  /// A document starts at each position 0.
  static Documents from_positions(const std::vector<int64_t>& positions, at::Device device);
  [[nodiscard]] int64_t count() const { return std::ssize(starts) - 1; }
};

/// What a recurrent op keeps of each document during generation.
struct RecurrentCache {
  Tensor states;          // fp32 [rows, size], or undefined outside generation
  Tensor rows;            // int64: each document's
  bool decoding = false;  // each token is the next of a document of its own
};

}  // namespace burnish::ops
