#pragma once

#include <string>

#include "burnish/ops/runtime/tensor.h"

namespace burnish::store {

/// Rows of the tensor `name` as a file holds them: contiguous, on the host, and in `type`. Refuses
/// NaN, infinity, and values that overflow `type`. The result may be `rows` itself.
Tensor checked_cast(const Tensor& rows, at::ScalarType type, const std::string& name);

}  // namespace burnish::store
