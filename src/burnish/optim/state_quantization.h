#pragma once

#include "burnish/optim/optimizer.h"

/// Quantizes a matrix's optimizer state to a few bits per weight, for checkpoints.
/// docs/formats.md gives the format.
///
/// As in Adafactor, most of a second moment is the product of a row factor and a column factor, so
/// only the residual is quantized. The first moment is stored divided by the root of the second,
/// since that ratio is what Adam applies.
namespace burnish::optim {

/// The number of rows that are quantized together, and share their column factors.
constexpr int64_t kPackedRows = 256;

struct MomentQuantizer {
  int exp_avg_bits = 0;
  int exp_avg_sq_bits = 0;  // 0 if there is no second moment

  [[nodiscard]] int64_t bytes(int64_t rows, int64_t columns) const;
  /// Both run on the host. The packed tensor is uint8.
  [[nodiscard]] Tensor pack(const MomentRows& block) const;
  [[nodiscard]] MomentRows unpack(const Tensor& bytes, int64_t rows, int64_t columns) const;
};

/// Quantizes the difference between fp32 master weights and their nearest bf16 values, which holds
/// the updates that are still too small to show in bf16. Its scale follows bf16's spacing, or is
/// smaller early in a run, so each exponent has its own factor.
struct RemainderQuantizer {
  int bits = 0;

  [[nodiscard]] int64_t bytes(int64_t rows, int64_t columns) const;
  [[nodiscard]] Tensor pack(const Tensor& weights) const;
  /// Returns fp32 weights that still round to `nearest`.
  [[nodiscard]] Tensor unpack(const Tensor& bytes, const Tensor& nearest) const;
};

}  // namespace burnish::optim
