#include "burnish/ops/moment_codes.h"

#include "burnish/core/error.h"
#include "burnish/ops/backend.h"
#include "burnish/ops/noise.h"

namespace burnish::ops {
namespace {

kernels::MomentCodeArgs code_arguments(const MomentCodes& moment, const Tensor& values,
                                       uint32_t seed) {
  expect_shape("moment codes: values", values, {moment.scales.numel() * kMomentBlock});
  expect_shape("moment codes: codes", moment.codes, values.sizes());
  expect(values.storage_offset() % 4 == 0 && moment.codes.storage_offset() % 16 == 0,
         "moment codes: buffers must start on 16 bytes");
  return {values.numel(),
          moment.squares,
          seed,
          data<float>(values),
          data<uint8_t>(moment.codes),
          data<float>(moment.scales)};
}

}  // namespace

void encode_moment(const MomentCodes& into, const Tensor& values, uint32_t seed) {
  if (fused(Op::kMomentCodes, values)) {
    return KernelsOn(values)->encode_moment(code_arguments(into, values, seed));
  }
  const Tensor size = values.abs().view({-1, kMomentBlock});
  const Tensor scales = size.amax(1, true);
  const Tensor root = (size / scales.masked_fill(scales.eq(0), 1)).sqrt_().view({-1});
  // Never so near 0 or 1 that the rounding of a root could change an exact code.
  const Tensor draw =
      (noise_like(values, seed).bitwise_right_shift_(22).to(at::kFloat) + 0.5) * 0x1p-10;
  const Tensor code = ((into.squares ? root.sqrt() * 255 : root * 127) + draw).floor_();
  into.scales.copy_(scales.view({-1}));
  if (into.squares) {
    into.codes.copy_(code.maximum(values.sign()));
  } else {
    into.codes.view(at::kChar).copy_(code * values.sign());
  }
}

Tensor decode_moment(const MomentCodes& moment) {
  if (fused(Op::kMomentCodes, moment.scales)) {
    Tensor values = empty(moment.codes.sizes(), moment.scales.options());
    KernelsOn(values)->decode_moment(code_arguments(moment, values, 0));
    return values;
  }
  const Tensor share = moment.squares ? moment.codes.to(at::kFloat) / 255
                                      : moment.codes.view(at::kChar).to(at::kFloat) / 127;
  const Tensor square = (share * share.abs()).view({-1, kMomentBlock});
  return ((moment.squares ? square.square() : square) * moment.scales.unsqueeze(1)).view({-1});
}

}  // namespace burnish::ops
