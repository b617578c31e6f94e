#include "burnish/ops/optim/adamw.h"

#include "burnish/core/error.h"
#include "burnish/ops/runtime/dispatch.h"

namespace burnish::ops {
namespace {

/// The twins work piece by piece, so that their temporaries stay small.
constexpr int64_t kPiece = int64_t{1} << 24;

}  // namespace

AdamWBuffers AdamWBuffers::from_fp32(const Tensor& weight, at::ScalarType type, const Tensor& grad,
                                     const Tensor& mean, const Tensor& variance) {
  const auto held = MasterWeight::zeros(weight.numel(), weight.options().dtype(type), true);
  held.write(weight);
  return {held, grad, mean, variance};
}

void adamw_reference(const AdamWBuffers& buffers, const AdamWStep& step, const Tensor& grad_scale) {
  const Tensor skip = grad_scale.isnan();
  for (int64_t first = 0; first < buffers.grad.numel(); first += kPiece) {
    const int64_t count = std::min(kPiece, buffers.grad.numel() - first);
    const auto piece = [&](const Tensor& buffer) { return buffer.narrow(0, first, count); };
    const Tensor grad = piece(buffers.grad) * grad_scale;
    const Tensor mean = (piece(buffers.exp_avg) * step.beta1).add_(grad, step.one_minus_beta1);
    const Tensor variance =
        (piece(buffers.exp_avg_sq) * step.beta2).addcmul_(grad, grad, step.one_minus_beta2);
    const Tensor change =
        mean * step.step_size / (variance.sqrt() * step.bias_correction2_rsqrt + step.eps);
    const MasterWeight weight = buffers.weight.narrow(first, count);
    const Tensor before = weight.read();
    const Tensor after = before.where(skip, before * step.decay - change);
    weight.write(after);
    piece(buffers.exp_avg).copy_(piece(buffers.exp_avg).where(skip, mean));
    piece(buffers.exp_avg_sq).copy_(piece(buffers.exp_avg_sq).where(skip, variance));
    piece(buffers.grad).masked_fill_(skip.logical_not(), 0);
  }
}

void adamw(const AdamWBuffers& buffers, const AdamWStep& step, const Tensor& grad_scale) {
  const auto& [value, rest] = buffers.weight;
  const int64_t count = value.numel();
  for (const Tensor& buffer : {value, rest, buffers.grad, buffers.exp_avg, buffers.exp_avg_sq}) {
    expect_shape("adamw: buffer", buffer, {count});
  }
  expect_shape("adamw: grad_scale", grad_scale, {1});
  expect_like("adamw: grad_scale", grad_scale, buffers.grad);
  const at::ScalarType type = value.scalar_type();
  expect(rest.defined() == (type != at::kFloat), "adamw: the weight must be exact");
  if (!has_fused_kernel(Op::kAdamW, value)) return adamw_reference(buffers, step, grad_scale);
  const bool half = type == at::kHalf;
  KernelGuard(value)->adamw({.count = count,
                             .step = step,
                             .grad_scale = data<float>(grad_scale),
                             .weight = half ? data<float>(rest) : dense_data(value, type),
                             .low_bits = half ? nullptr : data<int16_t>(rest),
                             .grad = data<float>(buffers.grad),
                             .exp_avg = data<float>(buffers.exp_avg),
                             .exp_avg_sq = data<float>(buffers.exp_avg_sq),
                             .half_copy = half ? dense_data(value, type) : nullptr});
}

void add_sum_of_squares(const Tensor& total, const Tensor& values) {
  expect_shape("add_sum_of_squares: total", total, {1});
  expect_shape("add_sum_of_squares: values", values, {-1});
  if (has_fused_kernel(Op::kSumOfSquares, values)) {
    return KernelGuard(values)->sum_of_squares(
        {values.numel(), matrix(values.unsqueeze(0)), data<float>(total)});
  }
  for (const Tensor& piece : values.split(kPiece)) total.add_(piece.to(at::kFloat).square().sum());
}

}  // namespace burnish::ops
