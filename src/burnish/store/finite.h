#pragma once

#include <string>

#include "burnish/ops/runtime/tensor.h"

namespace burnish::store {

/// Casts rows of the tensor `name` to a contiguous host tensor in `dtype`, for saving. Rejects NaN,
/// infinity and overflow. The result may alias `rows`.
Tensor checked_cast(const Tensor& rows, at::ScalarType dtype, const std::string& name);

}  // namespace burnish::store
