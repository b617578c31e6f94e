#pragma once

#include <vector>

#include "burnish/ops/dropout.h"
#include "burnish/ops/fp8.h"
#include "burnish/ops/tensor.h"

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
  Fp8 fp8;  // for the weight's three products, and not the adapters'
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
