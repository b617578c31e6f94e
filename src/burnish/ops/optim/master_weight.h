#pragma once

#include "burnish/ops/runtime/tensor.h"

namespace burnish::ops {

/// An fp32 master weight. For bf16 compute it is split into the nearest bf16 value, which the model
/// reads, and a signed 16-bit remainder:
///
///   fp32 bits = (bf16 bits << 16) + remainder
///
/// That is exact, and takes 4 bytes where a separate master copy would take 6. fp16 has a different
/// exponent, so it needs a full fp32 copy.
struct MasterWeight {
  Tensor value;
  Tensor remainder;  // int16 low bits, or the fp32 copy; undefined without a master weight

  /// Zeros, with the compute dtype of `options`.
  static MasterWeight zeros(int64_t size, const at::TensorOptions& options, bool exact);
  /// The bytes of `remainder` for each element of that dtype.
  static int64_t remainder_bytes(at::ScalarType dtype);

  /// Allocates the remainder, so that later writes keep all fp32 bits.
  void make_exact();
  /// In fp32. This may alias `value` or `remainder`.
  [[nodiscard]] Tensor read() const;
  void write(const Tensor& weight) const;
  [[nodiscard]] MasterWeight narrow(int64_t first, int64_t count) const;
};

/// The `value` that a MasterWeight holds for fp32 weights.
Tensor nearest_bf16(const Tensor& weights);

}  // namespace burnish::ops
