#pragma once

#include "burnish/ops/runtime/tensor.h"

/// Gradient accumulation into a weight's buffer, which does nothing for a frozen weight. For a bf16
/// gradient, the addend is summed in fp32 and then added with stochastic rounding.
namespace burnish::ops {

void add_to_grad(const Weight& weight, const Tensor& x);
/// grad[:m] += alpha * a[m, k] b[k, n]
void add_product_to_grad(const Weight& weight, const Tensor& a, const Tensor& b, double alpha = 1);
/// grad[ids[i]] += rows[i], for fp32 rows. Ids may repeat.
void add_rows_to_grad(const Weight& weight, const Tensor& ids, const Tensor& rows);

/// The chunk size, in elements, for upcasting a low-precision buffer to fp32.
int64_t upcast_chunk_elements(at::Device device);

}  // namespace burnish::ops
