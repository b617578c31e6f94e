#pragma once

#include "burnish/ops/runtime/tensor.h"

namespace burnish::ops {

struct GemmOptions {
  Tensor bias;  // fp32 [n]
  double alpha = 1;
  bool accumulate = false;
};

/// out[m, n] = alpha * a[m, k] b[k, n] + bias, added to `out` with `accumulate`. Records no
/// gradient. a and b share a dtype and may be transposed views; `out` has their dtype or is fp32.
void gemm_into(const Tensor& out, const Tensor& a, const Tensor& b,
               const GemmOptions& options = {});
Tensor gemm(const Tensor& a, const Tensor& b, const GemmOptions& options = {});

/// sums[n] += the sum of the rows of x[m, n], in fp32.
void add_column_sums(const Tensor& sums, const Tensor& x);

}  // namespace burnish::ops
