#pragma once

#include <span>

#include "burnish/ops/runtime/tensor.h"

/// Fake quantization for quantization-aware training (QAT). It matches compressed-tensors'
/// symmetric min-max observer bit for bit. For b bits, with each step rounded to the input's dtype:
///
///   scale = the group's absmax / (2^(b - 1) - 0.5)
///   result = round(clamp(x / scale, -2^(b - 1), 2^(b - 1) - 1)) * scale
///
/// The result has the input's dtype, and records no gradient.
namespace burnish::ops {

/// What a linear layer fake-quantizes. Gradients use the straight-through estimator.
struct FakeQuant {
  int64_t bits = 0;        // of the weights; 0 turns it off
  int64_t group_size = 0;  // as in fake_quantize_weight
  bool activations = false;

  [[nodiscard]] bool active() const { return bits > 0 || activations; }
};

/// For 4 bits: the largest of 128, 64 and 32 that divides all of `in_features`, or else 32.
int64_t default_group_size(std::span<const int64_t> in_features);

/// `weight` is [out, in], and may be a transposed view. `bits` is 8 or 4. `group_size` consecutive
/// columns share a scale, or with 0 a whole row. A row's last group may be short.
Tensor fake_quantize_weight(const Tensor& weight, int64_t bits, int64_t group_size);

/// Per-token int8 fake quantization of x[tokens, features].
Tensor fake_quantize_rows(const Tensor& x);

}  // namespace burnish::ops
