#pragma once

#include <array>
#include <string_view>

#include "burnish/ops/runtime/tensor.h"

/// Products of operands that are rounded to 8-bit floats. A block of an operand is first multiplied
/// by the greatest power of two that keeps it within the format. Such a scale rounds nothing, so
/// the rounded values are exact in bf16, and any GEMM can stand in for the FP8 one.
namespace burnish::ops {

/// How a linear layer uses FP8.
struct Fp8 {
  enum Format : uint8_t { kOff, kE4m3, kHybrid };  // hybrid has e5m2 gradients
  static constexpr std::array<std::string_view, 3> kNames{"none", "e4m3", "hybrid"};
  Format format = kOff;
  bool blockwise = false;  // as against one scale for a tensor

  [[nodiscard]] bool active() const { return format != kOff; }
};

/// A factor of a product, as [rows, depth]. It may be a transposed view.
struct Fp8Operand {
  /// Blockwise, a weight has a scale for each 128 x 128 values, and the others for each 1 x 128.
  enum Role : uint8_t { kActivation, kWeight, kGradient };
  Tensor values;
  Role role;
};

/// The operand as the product sees it, in its own type.
Tensor fp8_round(const Fp8Operand& operand, const Fp8& recipe);

/// a b' + bias, in a's type. Records no gradient.
Tensor fp8_gemm(const Fp8Operand& a, const Fp8Operand& b, const Fp8& recipe,
                const Tensor& bias = {});
/// Adds a b' to a weight's gradient.
void add_fp8_product_to_grad(const Weight& weight, const Fp8Operand& a, const Fp8Operand& b,
                             const Fp8& recipe);

/// Whether products run on a GPU's FP8 units, as against being emulated.
bool has_fp8_gemm(at::Device device, at::ScalarType type, const Fp8& recipe);

}  // namespace burnish::ops
