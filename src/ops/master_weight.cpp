#include "burnish/ops/master_weight.h"

namespace burnish::ops {

Tensor MasterWeight::read() const {
  Tensor wide = value.to(at::kFloat);
  if (low_bits.defined()) wide.view(at::kInt).add_(low_bits);
  return wide;
}

void MasterWeight::write(const Tensor& weight) const {
  if (!low_bits.defined() || weight.scalar_type() == at::kBFloat16) {
    value.copy_(weight);
    if (low_bits.defined()) low_bits.zero_();
    return;
  }
  const Tensor bits = weight.to(value.device(), at::kFloat).view(at::kInt);
  value.view(at::kShort).copy_((bits + 0x8000).bitwise_right_shift_(16));
  low_bits.copy_(bits.bitwise_left_shift(16).bitwise_right_shift_(16));
}

MasterWeight MasterWeight::narrow(int64_t first, int64_t count) const {
  return {value.narrow(0, first, count),
          low_bits.defined() ? low_bits.narrow(0, first, count) : low_bits};
}

}  // namespace burnish::ops
