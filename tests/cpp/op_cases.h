#pragma once

#include <functional>
#include <string>
#include <vector>

#include "burnish/ops/tensor.h"

namespace burnish::testing {

/// How one case is run. Inputs are always drawn at `precision`, so that a twin working in fp32 gets
/// the very values that a bf16 kernel got.
struct Trial {
  at::ScalarType precision;
  at::ScalarType type;
  bool twin;
};

struct OpCase {
  std::string name;
  /// Returns the op's outputs, and then every gradient.
  std::function<Tensors(const Trial&)> run;
  /// How many times a value is rounded to the compute type on its longest way through the op.
  int roundings = 1;
};

/// The one table of cases, for every set of kernels. Sizes are odd on purpose.
std::vector<OpCase> op_cases();

}  // namespace burnish::testing
