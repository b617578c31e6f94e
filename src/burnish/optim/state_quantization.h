#pragma once

#include "burnish/optim/optimizer.h"

/// A matrix's state in a few bits a weight, for checkpoints. docs/checkpoints.md gives the layout.
///
/// Most of a second moment is the product of a factor for its row and one for its column, so only
/// what is left is coded. The first moment is coded as a multiple of the second's root, since that
/// ratio is what an update uses.
namespace burnish::optim {

/// The rows that are packed together, and share their columns' factors.
constexpr int64_t kPackedRows = 256;

struct MomentQuantizer {
  int exp_avg_bits = 0;
  int exp_avg_sq_bits = 0;  // 0 if there is no variance

  [[nodiscard]] int64_t bytes(int64_t rows, int64_t columns) const;
  /// Both work on the host. The bytes are uint8.
  [[nodiscard]] Tensor pack(const MomentRows& block) const;
  [[nodiscard]] MomentRows unpack(const Tensor& bytes, int64_t rows, int64_t columns) const;
};

/// What fp32 weights have beyond their nearest bf16 values: the training that has yet to show.
/// It is as wide as bf16's spacing, or early in a run narrower, so each exponent has a factor too.
struct RemainderQuantizer {
  int bits = 0;

  [[nodiscard]] int64_t bytes(int64_t rows, int64_t columns) const;
  [[nodiscard]] Tensor pack(const Tensor& weights) const;
  /// fp32 weights whose nearest bf16 values are still the given ones.
  [[nodiscard]] Tensor unpack(const Tensor& bytes, const Tensor& nearest) const;
};

}  // namespace burnish::optim
