#pragma once

#include <vector>

#include "burnish/ops/pointwise/dropout.h"
#include "burnish/ops/quant/fake_quant.h"
#include "burnish/ops/quant/fp8.h"
#include "burnish/ops/quant/quantized.h"

namespace burnish::ops {

/// LoRA on the output columns from `offset` on: they gain scale * dropout(x) down' up'.
struct LoraWeights {
  int64_t offset = 0;
  Weight lora_a;  // [rank, in]
  Weight lora_b;  // [columns, rank]
  double scale = 1;
  Dropout dropout;
};

struct LinearWeights {
  Weight weight;  // [out, in], of x's type
  Weight bias;    // fp32 [out], optional
  std::vector<LoraWeights> adapters;
  Fp8 fp8;  // for the weight's three products, and not the adapters'
  std::optional<QuantizedMatrix> quantized;  // in place of the weight, and then without FP8
  bool quantized_transposed = false;         // it holds [in, out]
  FakeQuant fake_quant;  // of the weight with its adapters added in, which can then have no dropout

  [[nodiscard]] int64_t out_features() const {
    return quantized ? quantized->size(quantized_transposed ? 1 : 0) : weight.value.size(0);
  }
  /// The weight's values. Codes are expanded in `type`.
  [[nodiscard]] Tensor dense_weight(at::ScalarType type) const;
  /// The same with the adapters added in. Records no gradient.
  [[nodiscard]] Tensor merged(at::ScalarType type) const;
  /// out = x weight' if `transposed`, and else x weight.
  void multiply_into(const Tensor& out, const Tensor& x, bool transposed,
                     const GemmOptions& options = {}) const;
  /// The weight and bias of some outputs, and no adapter.
  [[nodiscard]] LinearWeights slice_outputs(int64_t first, int64_t count) const;
};

/// x[tokens, in] weight' + bias, and the adapters. Unless `value_wanted`, the result serves only to
/// send a gradient back, and may hold anything.
Tensor linear(const Tensor& x, const LinearWeights& weights, bool value_wanted = true);
Tensor linear_reference(const Tensor& x, const LinearWeights& weights);

/// The same in fp32, whatever the types, and without FP8.
Tensor linear_in_fp32(const Tensor& x, LinearWeights weights);

/// The two passes with no graph. The first fills `y`, if that is defined, and returns what the
/// second needs of the adapters. The second adds the weights' gradients, and fills `grad_x` if that
/// is defined. The weight may be a transposed view.
Tensors linear_forward(const Tensor& y, const Tensor& x, const LinearWeights& weights);
void linear_backward(const Tensor& grad_x, const Tensor& grad_y, const Tensor& x,
                     const Tensors& narrows, const LinearWeights& weights);

/// Rows `ids` of a table, in fp32. Looking up `padding_row` gives it no gradient.
Tensor embedding(const Tensor& ids, const Weight& table, int64_t padding_row = -1);

}  // namespace burnish::ops
