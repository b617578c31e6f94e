#pragma once

#include "burnish/ops/attention/documents.h"

namespace burnish::ops {

/// y[t] = the sum over b of weight[taps - 1 - b] * x[t - b], as far back as t's document goes.
/// x is [tokens, width], and `weight` is fp32 [taps, width]. The memory holds taps - 1 rows of x.
Tensor causal_conv1d(const Tensor& x, const Tensor& weight, const Documents& documents,
                     const RecurrentCache& memory = {});

}  // namespace burnish::ops
