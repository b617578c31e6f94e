#pragma once

#include "burnish/ops/runtime/tensor.h"

namespace burnish::ops {

/// logits = scale * (hidden [weight, extra]' + bias). No method records a gradient. Each works on
/// as many of the first classes as the logits have columns.
struct LmHead {
  Weight weight;  // [classes, width]
  Weight bias;    // fp32 [classes], optional
  double scale = 1;
  Weight extra;  // an adapter's further columns, optional. Hidden states then have as many more.

  [[nodiscard]] int64_t hidden_size() const {
    return weight.value.size(1) + (extra.value.defined() ? extra.value.size(1) : 0);
  }
  void logits_into(const Tensor& logits, const Tensor& hidden) const;
  /// These two leave out the bias, and take `factor` in place of the scale.
  void backward_input(const Tensor& grad_hidden, const Tensor& grad_logits, double factor) const;
  void backward_weight(const Tensor& grad_logits, const Tensor& hidden, double factor) const;
};

}  // namespace burnish::ops
