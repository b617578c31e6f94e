#pragma once

#include "burnish/kernels/arguments.h"
#include "burnish/ops/master_weight.h"

namespace burnish::ops {

using kernels::AdamWStep;

/// Flat buffers of one length. All but the weight are fp32.
struct AdamWBuffers {
  MasterWeight weight;
  Tensor grad;
  Tensor mean;
  Tensor variance;
};

/// One update, with the gradient scaled for clipping. It leaves the gradient zero.
void adamw(const AdamWBuffers& buffers, const AdamWStep& step);
void adamw_plain(const AdamWBuffers& buffers, const AdamWStep& step);

/// Of a flat fp32 buffer.
double sum_of_squares(const Tensor& values);

}  // namespace burnish::ops
