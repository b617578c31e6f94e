#pragma once

#include <span>

#include "burnish/ops/runtime/tensor.h"

/// Rounding for quantisation-aware training, bit for bit as compressed-tensors does it with a
/// symmetric min-max observer. For b bits, with each step rounded to the input's type:
///
///   scale = the group's largest size / (2^(b - 1) - 0.5)
///   result = round(clamp(x / scale, -2^(b - 1), 2^(b - 1) - 1)) * scale
///
/// The result has the input's type, and records no gradient.
namespace burnish::ops {

/// What a linear layer rounds before it multiplies. Gradients pass straight through.
struct FakeQuant {
  int64_t bits = 0;        // of weights; 0 leaves them
  int64_t group_size = 0;  // as below
  bool activations = false;

  [[nodiscard]] bool active() const { return bits > 0 || activations; }
};

/// For 4 bits: the largest of 128, 64 and 32 that divides all these numbers of columns, or 32.
int64_t default_group_size(std::span<const int64_t> widths);

/// `weight` is [out, in], and may be a transposed view. `bits` is 8 or 4. `group` successive
/// columns share a scale, or with 0 a whole row. A row's last group may be short.
Tensor fake_quantize_weight(const Tensor& weight, int64_t bits, int64_t group);

/// To int8, with a scale for each row of x[tokens, width].
Tensor fake_quantize_rows(const Tensor& x);

}  // namespace burnish::ops
