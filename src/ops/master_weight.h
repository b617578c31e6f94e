#pragma once

#include "burnish/ops/tensor.h"

namespace burnish::ops {

/// An fp32 weight. For bf16 compute it is held as the nearest bf16 value, which the model reads,
/// and the 16 low bits, which as a signed number make up the difference:
///
///   fp32 bits = (bf16 bits << 16) + low bits
///
/// That is exact, and takes 4 bytes where a separate master copy would take 6.
struct MasterWeight {
  Tensor value;
  Tensor low_bits;  // int16; undefined beside fp32 values, and where only the bf16 value is kept

  /// In fp32. This may be `value` itself.
  [[nodiscard]] Tensor read() const;
  void write(const Tensor& weight) const;
  [[nodiscard]] MasterWeight narrow(int64_t first, int64_t count) const;
};

}  // namespace burnish::ops
