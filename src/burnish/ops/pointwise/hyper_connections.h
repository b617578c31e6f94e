#pragma once

#include "burnish/ops/runtime/tensor.h"

/// Hyper-connections: several residual streams side by side, fp32 [tokens, streams * width].
///
/// The first two ops hand the streams on. Use only what they hand on, and only once: one gradient
/// of that size then serves them all.
namespace burnish::ops {

struct StreamsOutput {
  Tensor streams;
  Tensor values;
};

/// The streams over their root mean square, times an fp32 weight[outputs * streams * width]'.
StreamsOutput project_streams(const Tensor& streams, const Weight& weight, double eps);

/// The sum of the streams, each times its column of `shares`.
StreamsOutput read_streams(const Tensor& streams, const Tensor& shares);

/// New stream i is the sum over j of mixing[token, i, j] * stream j, plus shares[token, i] * x.
Tensor write_streams(const Tensor& streams, const Tensor& mixing, const Tensor& shares,
                     const Tensor& x);

}  // namespace burnish::ops
