#include "burnish/ops/gemm.h"

#include "burnish/ops/autograd.h"
#include "burnish/ops/backend.h"

namespace burnish::ops {
namespace {

void gemm_plain(const Tensor& out, const Tensor& a, const Tensor& b, const GemmOptions& options) {
  Tensor product = a.to(out.dtype()).mm(b.to(out.dtype())).to(at::kFloat) * options.alpha;
  if (options.bias.defined()) product += options.bias;
  out.copy_(options.accumulate ? product + out : product);
}

}  // namespace

void gemm_into(const Tensor& out, const Tensor& a, const Tensor& b, const GemmOptions& options) {
  expect_shape("gemm: a", a, {-1, -1});
  expect_shape("gemm: b", b, {a.size(1), -1});
  expect_shape("gemm: out", out, {a.size(0), b.size(1)});
  expect_shape("gemm: bias", options.bias, {b.size(1)});
  expect_like("gemm: b", b, a);
  const NoGrad no_grad;
  const auto* kernels = kernels_for(a);
  if (kernels == nullptr || a.numel() == 0 || b.numel() == 0) return gemm_plain(out, a, b, options);

  const bool a_transposed = a.stride(1) != 1 && a.stride(0) == 1;
  const bool b_transposed = b.stride(1) != 1 && b.stride(0) == 1;
  const Tensor stored_a = a_transposed ? a.t() : with_dense_rows(a);
  const Tensor stored_b = b_transposed ? b.t() : with_dense_rows(b);
  kernels->gemm({.m = a.size(0),
                 .n = b.size(1),
                 .k = a.size(1),
                 .a = matrix(stored_a),
                 .b = matrix(stored_b),
                 .c = matrix(out),
                 .a_transposed = a_transposed,
                 .b_transposed = b_transposed,
                 .bias = data<float>(options.bias),
                 .alpha = static_cast<float>(options.alpha),
                 .accumulate = options.accumulate});
}

Tensor gemm(const Tensor& a, const Tensor& b, const GemmOptions& options) {
  Tensor out = empty({a.size(0), b.size(1)}, a.options());
  gemm_into(out, a, b, options);
  return out;
}

void add_column_sums(const Tensor& sums, const Tensor& x) {
  expect_shape("add_column_sums: x", x, {-1, sums.numel()});
  if (const auto* kernels = kernels_for(x)) {
    kernels->column_sum({x.size(0), x.size(1), matrix(x), data<float>(sums)});
  } else {
    sums.add_(x.sum(0, false, at::kFloat));
  }
}

}  // namespace burnish::ops
