#include "burnish/ops/master_weight.h"

namespace burnish::ops {

MasterWeight MasterWeight::zeros(int64_t size, const at::TensorOptions& options, bool exact) {
  MasterWeight weight{ops::zeros({size}, options), {}};
  if (exact) weight.make_exact();
  return weight;
}

int64_t MasterWeight::rest_bytes(at::ScalarType type) {
  if (type == at::kFloat) return 0;
  return type == at::kHalf ? 4 : 2;
}

Tensor nearest_bf16(const Tensor& weights) {
  return (weights.view(at::kInt) + 0x8000)
      .bitwise_right_shift_(16)
      .to(at::kShort)
      .view(at::kBFloat16);
}

void MasterWeight::make_exact() {
  if (rest.defined() || value.scalar_type() == at::kFloat) return;
  rest = value.scalar_type() == at::kHalf
             ? empty(value.sizes(), value.options().dtype(at::kFloat)).copy_(value)
             : ops::zeros(value.sizes(), value.options().dtype(at::kShort));
}

Tensor MasterWeight::read() const {
  if (rest.defined() && rest.is_floating_point()) return rest;
  Tensor wide = value.to(at::kFloat);
  if (rest.defined()) wide.view(at::kInt).add_(rest);
  return wide;
}

void MasterWeight::write(const Tensor& weight) const {
  if (!rest.defined() || rest.is_floating_point()) {
    value.copy_(weight);
    if (rest.defined()) rest.copy_(weight);
  } else if (weight.scalar_type() == at::kBFloat16) {
    value.copy_(weight);
    rest.zero_();
  } else {
    const Tensor wide = weight.to(value.device(), at::kFloat);
    value.copy_(nearest_bf16(wide));
    rest.copy_(wide.view(at::kInt).bitwise_left_shift(16).bitwise_right_shift_(16));
  }
}

MasterWeight MasterWeight::narrow(int64_t first, int64_t count) const {
  return {value.narrow(0, first, count), rest.defined() ? rest.narrow(0, first, count) : rest};
}

}  // namespace burnish::ops
