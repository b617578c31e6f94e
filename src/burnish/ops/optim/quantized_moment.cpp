#include "burnish/ops/optim/quantized_moment.h"

#include "burnish/core/error.h"
#include "burnish/ops/pointwise/random_bits.h"
#include "burnish/ops/runtime/dispatch.h"

namespace burnish::ops {
namespace {

kernels::QuantizeMomentArgs code_arguments(const QuantizedMoment& moment, const Tensor& values,
                                           uint32_t seed) {
  expect_shape("moment codes: values", values, {moment.scales.numel() * kMomentBlock});
  expect_shape("moment codes: codes", moment.data, values.sizes());
  expect(values.storage_offset() % 4 == 0 && moment.data.storage_offset() % 16 == 0,
         "moment codes: buffers must start on 16 bytes");
  return {values.numel(),      moment.second_moment,       seed,
          data<float>(values), data<uint8_t>(moment.data), data<float>(moment.scales)};
}

}  // namespace

void quantize_moment(const QuantizedMoment& into, const Tensor& values, uint32_t seed) {
  if (has_fused_kernel(Op::kQuantizedMoment, values)) {
    return KernelGuard(values)->quantize_moment(code_arguments(into, values, seed));
  }
  const Tensor size = values.abs().view({-1, kMomentBlock});
  const Tensor scales = size.amax(1, true);
  const Tensor root = (size / scales.masked_fill(scales.eq(0), 1)).sqrt_().view({-1});
  // Never so near 0 or 1 that the rounding of a root could change an exact code.
  const Tensor draw =
      (random_bits_like(values, seed).bitwise_right_shift_(22).to(at::kFloat) + 0.5) * 0x1p-10;
  const Tensor code = ((into.second_moment ? root.sqrt() * 255 : root * 127) + draw).floor_();
  into.scales.copy_(scales.view({-1}));
  if (into.second_moment) {
    into.data.copy_(code.maximum(values.sign()));
  } else {
    into.data.view(at::kChar).copy_(code * values.sign());
  }
}

Tensor dequantize_moment(const QuantizedMoment& moment) {
  if (has_fused_kernel(Op::kQuantizedMoment, moment.scales)) {
    Tensor values = empty(moment.data.sizes(), moment.scales.options());
    KernelGuard(values)->dequantize_moment(code_arguments(moment, values, 0));
    return values;
  }
  const Tensor share = moment.second_moment ? moment.data.to(at::kFloat) / 255
                                            : moment.data.view(at::kChar).to(at::kFloat) / 127;
  const Tensor square = (share * share.abs()).view({-1, kMomentBlock});
  return ((moment.second_moment ? square.square() : square) * moment.scales.unsqueeze(1))
      .view({-1});
}

}  // namespace burnish::ops
