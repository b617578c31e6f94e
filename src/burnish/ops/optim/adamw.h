#pragma once

#include "burnish/kernels/arguments.h"
#include "burnish/ops/optim/master_weight.h"

namespace burnish::ops {

using kernels::AdamWStep;

/// Flat buffers of one length. The gradient and the moments are fp32.
struct AdamWBuffers {
  MasterWeight weight;
  Tensor grad;
  Tensor exp_avg;
  Tensor exp_avg_sq;

  /// Holds an fp32 weight in the form that suits computing in `type`.
  static AdamWBuffers from_fp32(const Tensor& weight, at::ScalarType type, const Tensor& grad,
                                const Tensor& mean, const Tensor& variance);
};

/// One update, which leaves the gradient zero. `grad_scale`, for clipping, is one fp32 value on the
/// device, so that the host need not read the norm. If it is NaN, nothing is changed.
void adamw(const AdamWBuffers& buffers, const AdamWStep& step, const Tensor& grad_scale);
void adamw_reference(const AdamWBuffers& buffers, const AdamWStep& step, const Tensor& grad_scale);

/// Adds the squares of a flat buffer to `total`, which is one fp32 value.
void add_sum_of_squares(const Tensor& total, const Tensor& values);

}  // namespace burnish::ops
