#pragma once

#include <vector>

#include "burnish/ops/dropout.h"
#include "burnish/ops/fake_quant.h"
#include "burnish/ops/fp8.h"
#include "burnish/ops/quantized.h"

namespace burnish::ops {

/// LoRA on the output columns from `offset` on: they gain scale * dropout(x) down' up'.
struct LowRank {
  int64_t offset = 0;
  Weight down;  // [rank, in]
  Weight up;    // [columns, rank]
  double scale = 1;
  Dropout dropout;
};

struct LinearWeights {
  Weight weight;  // [out, in], of x's type
  Weight bias;    // fp32 [out], optional
  std::vector<LowRank> adapters;
  Fp8 fp8;                               // for the weight's three products, and not the adapters'
  std::optional<QuantizedMatrix> coded;  // in place of the weight, and then without FP8
  bool coded_transposed = false;         // it holds [in, out]
  FakeQuant rounding;  // of the weight with its adapters added in, which can then have no dropout

  [[nodiscard]] int64_t outputs() const {
    return coded ? coded->size(coded_transposed ? 1 : 0) : weight.value.size(0);
  }
  /// The weight's values. Codes are expanded in `type`.
  [[nodiscard]] Tensor matrix(at::ScalarType type) const;
  /// The same with the adapters added in. Records no gradient.
  [[nodiscard]] Tensor merged(at::ScalarType type) const;
  /// out = x weight' if `transposed`, and else x weight.
  void multiply_into(const Tensor& out, const Tensor& x, bool transposed,
                     const GemmOptions& options = {}) const;
  /// The weight and bias of some outputs, and no adapter.
  [[nodiscard]] LinearWeights for_outputs(int64_t first, int64_t count) const;
};

/// x[tokens, in] weight' + bias, and the adapters. Unless `value_wanted`, the result serves only to
/// send a gradient back, and may hold anything.
Tensor linear(const Tensor& x, const LinearWeights& weights, bool value_wanted = true);
Tensor linear_plain(const Tensor& x, const LinearWeights& weights);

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
