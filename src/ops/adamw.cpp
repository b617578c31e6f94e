#include "burnish/ops/adamw.h"

#include "burnish/core/error.h"
#include "burnish/ops/backend.h"

namespace burnish::ops {
namespace {

/// The twins work piece by piece, so that their temporaries stay small.
constexpr int64_t kPiece = int64_t{1} << 24;

}  // namespace

void adamw_plain(const AdamWBuffers& buffers, const AdamWStep& step) {
  for (int64_t first = 0; first < buffers.grad.numel(); first += kPiece) {
    const int64_t count = std::min(kPiece, buffers.grad.numel() - first);
    const Tensor grad = buffers.grad.narrow(0, first, count) * step.grad_scale;
    const Tensor mean = buffers.mean.narrow(0, first, count);
    const Tensor variance = buffers.variance.narrow(0, first, count);
    mean.mul_(step.beta1).add_(grad, step.one_minus_beta1);
    variance.mul_(step.beta2).addcmul_(grad, grad, step.one_minus_beta2);
    const Tensor change =
        mean * step.step_size / (variance.sqrt() * step.root_correction + step.eps);
    const MasterWeight weight = buffers.weight.narrow(first, count);
    weight.write(weight.read() * step.decay - change);
  }
  buffers.grad.zero_();
}

void adamw(const AdamWBuffers& buffers, const AdamWStep& step) {
  const auto& [value, low_bits] = buffers.weight;
  const int64_t count = value.numel();
  for (const Tensor& buffer : {value, low_bits, buffers.grad, buffers.mean, buffers.variance}) {
    expect_shape("adamw: buffer", buffer, {count});
  }
  const at::ScalarType type = low_bits.defined() ? at::kBFloat16 : at::kFloat;
  expect(value.scalar_type() == type, "adamw: the weight must be fp32, or bf16 with its low bits");
  const auto* kernels = kernels_for(value);
  if (kernels == nullptr) return adamw_plain(buffers, step);
  kernels->adamw({.count = count,
                  .step = step,
                  .weight = dense_data(value, type),
                  .low_bits = data<int16_t>(low_bits),
                  .grad = data<float>(buffers.grad),
                  .mean = data<float>(buffers.mean),
                  .variance = data<float>(buffers.variance)});
}

double sum_of_squares(const Tensor& values) {
  if (const auto* kernels = kernels_for(values)) {
    return kernels->sum_of_squares(data<float>(values), values.numel());
  }
  const Tensor total = zeros({}, values.options());
  for (const Tensor& piece : values.split(kPiece)) total.add_(piece.square().sum());
  return total.item<double>();
}

}  // namespace burnish::ops
