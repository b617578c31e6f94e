#pragma once

#include "burnish/ops/runtime/tensor.h"

namespace burnish::ops {

/// An fp32 weight. For bf16 compute it is held as the nearest bf16 value, which the model reads,
/// and the 16 low bits, which as a signed number make up the difference:
///
///   fp32 bits = (bf16 bits << 16) + low bits
///
/// That is exact, and takes 4 bytes where a separate master copy would take 6. fp16 has another
/// exponent, and needs the whole copy.
struct MasterWeight {
  Tensor value;
  Tensor remainder;  // the low bits as int16, or the copy; undefined where only the value is kept

  /// Zeros, computed with in the type of `options`.
  static MasterWeight zeros(int64_t size, const at::TensorOptions& options, bool exact);
  /// The bytes of `rest` for each element of that type.
  static int64_t remainder_bytes(at::ScalarType type);

  /// From now on keeps every bit that is written.
  void make_exact();
  /// In fp32. This may be `value` or `rest` itself.
  [[nodiscard]] Tensor read() const;
  void write(const Tensor& weight) const;
  [[nodiscard]] MasterWeight narrow(int64_t first, int64_t count) const;
};

/// The `value` that a MasterWeight holds for fp32 weights.
Tensor nearest_bf16(const Tensor& weights);

}  // namespace burnish::ops
