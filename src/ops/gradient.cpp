#include "burnish/ops/gradient.h"

#include <ATen/ops/arange.h>

#include "burnish/ops/gemm.h"
#include "burnish/ops/logit_chunks.h"
#include "burnish/ops/rounding.h"

namespace burnish::ops {
namespace {

bool is_narrow(const Weight& weight) {
  return weight.dither != nullptr && weight.grad.scalar_type() == at::kBFloat16;
}

}  // namespace

int64_t piece_elements(at::Device device) {
  // On a CPU, pieces stay in the cache. Elsewhere they must outlast the launch of a kernel.
  return device.is_cpu() ? int64_t{1} << 19 : int64_t{1} << 25;
}

void add_to_grad(const Weight& weight, const Tensor& x) {
  if (!weight.trains()) return;
  if (!is_narrow(weight)) {
    weight.grad.add_(x);
  } else if (weight.grad.is_contiguous()) {
    add_rounded(weight.grad, x.to(at::kFloat), weight.dither->next());
  } else {
    add_rounded(weight.grad.t(), x.t().to(at::kFloat), weight.dither->next());
  }
}

void add_product_to_grad(const Weight& weight, const Tensor& a, const Tensor& b, double alpha) {
  if (!weight.trains()) return;
  const Tensor sum = weight.grad.narrow(0, 0, a.size(0));
  if (!is_narrow(weight)) return gemm_into(sum, a, b, {.alpha = alpha, .accumulate = true});
  // Each piece reads all of b, which so many rows repay.
  const int64_t elements = std::max(4 * piece_elements(a.device()), 1024 * b.size(1));
  for (const Chunk& part : chunks_of(a.size(0), b.size(1), 4 * elements)) {
    const Tensor product = empty({part.count, b.size(1)}, a.options().dtype(at::kFloat));
    gemm_into(product, part(a), b, {.alpha = alpha});
    add_rounded(part(sum), product, weight.dither->next());
  }
}

void add_rows_to_grad(const Weight& weight, const Tensor& ids, const Tensor& rows) {
  if (!weight.trains()) return;
  if (!is_narrow(weight)) {
    weight.grad.index_add_(0, ids, rows);
    return;
  }
  // An id's rows are summed at its last place, which finds them without reading the ids.
  const Tensor last = zeros({weight.grad.size(0)}, ids.options())
                          .scatter_reduce_(0, ids, at::arange(ids.numel(), ids.options()), "amax")
                          .index_select(0, ids);
  const Tensor sums = weight.grad.index_select(0, ids);
  add_rounded(sums, zeros(rows.sizes(), rows.options()).index_add_(0, last, rows),
              weight.dither->next());
  weight.grad.index_copy_(0, ids, sums.index_select(0, last));
}

}  // namespace burnish::ops
