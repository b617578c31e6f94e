#include "burnish/ops/quant/fake_quant.h"

#include <ATen/ops/constant_pad_nd.h>

#include <algorithm>

#include "burnish/core/error.h"
#include "burnish/ops/runtime/autograd.h"
#include "burnish/ops/runtime/dispatch.h"

namespace burnish::ops {
namespace {

Tensor fake_quantize_plain(const Tensor& x, int64_t bits, int64_t group) {
  const int64_t half = int64_t{1} << (bits - 1);
  const int64_t lacking = (group - x.size(1) % group) % group;
  const Tensor groups =
      (lacking > 0 ? at::constant_pad_nd(x, {0, lacking}) : x).unflatten(1, {-1, group});
  // A GPU would multiply by the reciprocal of a plain number, which rounds otherwise.
  const Tensor steps = empty({}, x.options()).fill_(static_cast<double>(half) - 0.5);
  const Tensor scales = groups.abs().amax(2, true) / steps;
  const at::ScalarType type = x.scalar_type();
  const double epsilon = type == at::kBFloat16 ? 0x1p-7 : (type == at::kHalf ? 0x1p-10 : 0x1p-23);
  scales.masked_fill_(scales.eq(0), epsilon);
  const Tensor rounded = (groups / scales).clamp_(-half, half - 1).round_().mul_(scales);
  return rounded.flatten(1).narrow(1, 0, x.size(1));
}

}  // namespace

int64_t default_group_size(std::span<const int64_t> widths) {
  int64_t group = 128;
  while (group > 32 &&
         std::ranges::any_of(widths, [&](int64_t width) { return width % group != 0; }))
    group /= 2;
  return group;
}

Tensor fake_quantize_weight(const Tensor& weight, int64_t bits, int64_t group) {
  expect_shape("fake quantisation: input", weight, {-1, -1});
  expect((bits == 4 || bits == 8) && group >= 0,
         "fake quantisation: cannot round to {} bits in groups of {}", bits, group);
  const NoGrad no_grad;
  if (weight.numel() == 0) return empty(weight.sizes(), weight.options());
  group = group > 0 ? std::min(group, weight.size(1)) : weight.size(1);
  if (!has_fused_kernel(Op::kFakeQuant, weight)) return fake_quantize_plain(weight, bits, group);

  const bool transposed = weight.stride(1) != 1 && weight.stride(0) == 1;
  const Tensor x = transposed ? weight.t() : with_dense_rows(weight);
  const Tensor y = empty(x.sizes(), x.options());
  KernelGuard(x)->fake_quant(
      {x.size(0), x.size(1), group, transposed, static_cast<int>(bits), matrix(x), matrix(y)});
  return transposed ? y.t() : y;
}

Tensor fake_quantize_rows(const Tensor& x) { return fake_quantize_weight(x, 8, 0); }

}  // namespace burnish::ops
