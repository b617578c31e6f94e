#include "burnish/ops/optim/master_weight.h"

namespace burnish::ops {

MasterWeight MasterWeight::zeros(int64_t size, const at::TensorOptions& options, bool exact) {
  MasterWeight weight{ops::zeros({size}, options), {}};
  if (exact) weight.make_exact();
  return weight;
}

int64_t MasterWeight::remainder_bytes(at::ScalarType dtype) {
  if (dtype == at::kFloat) return 0;
  return dtype == at::kHalf ? 4 : 2;
}

Tensor nearest_bf16(const Tensor& weights) {
  return (weights.view(at::kInt) + 0x8000)
      .bitwise_right_shift_(16)
      .to(at::kShort)
      .view(at::kBFloat16);
}

void MasterWeight::make_exact() {
  if (remainder.defined() || value.scalar_type() == at::kFloat) return;
  remainder = value.scalar_type() == at::kHalf
                  ? empty(value.sizes(), value.options().dtype(at::kFloat)).copy_(value)
                  : ops::zeros(value.sizes(), value.options().dtype(at::kShort));
}

Tensor MasterWeight::read() const {
  if (remainder.defined() && remainder.is_floating_point()) return remainder;
  Tensor fp32 = value.to(at::kFloat);
  if (remainder.defined()) fp32.view(at::kInt).add_(remainder);
  return fp32;
}

void MasterWeight::write(const Tensor& weight) const {
  if (!remainder.defined() || remainder.is_floating_point()) {
    value.copy_(weight);
    if (remainder.defined()) remainder.copy_(weight);
  } else if (weight.scalar_type() == at::kBFloat16) {
    value.copy_(weight);
    remainder.zero_();
  } else {
    const Tensor fp32 = weight.to(value.device(), at::kFloat);
    value.copy_(nearest_bf16(fp32));
    remainder.copy_(fp32.view(at::kInt).bitwise_left_shift(16).bitwise_right_shift_(16));
  }
}

MasterWeight MasterWeight::narrow(int64_t first, int64_t count) const {
  return {value.narrow(0, first, count),
          remainder.defined() ? remainder.narrow(0, first, count) : remainder};
}

}  // namespace burnish::ops
