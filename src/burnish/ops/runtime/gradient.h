#pragma once

#include "burnish/ops/runtime/tensor.h"

/// Adds to a weight's gradient, and does nothing for a frozen one. What is added to a bf16 gradient
/// is first summed in fp32, and then rounded at random.
namespace burnish::ops {

void add_to_grad(const Weight& weight, const Tensor& x);
/// grad[:m] += alpha * a[m, k] b[k, n]
void add_product_to_grad(const Weight& weight, const Tensor& a, const Tensor& b, double alpha = 1);
/// grad[ids[i]] += rows[i], for fp32 rows. Ids may repeat.
void add_rows_to_grad(const Weight& weight, const Tensor& ids, const Tensor& rows);

/// How many fp32 values to work on at once, where a narrow buffer is widened piece by piece.
int64_t upcast_chunk_elements(at::Device device);

}  // namespace burnish::ops
