#pragma once

#include <functional>
#include <string>
#include <vector>

#include "burnish/ops/runtime/op_test_case.h"

namespace burnish::testing {

using ops::OpTestCase;

struct OpCase {
  std::string name;
  /// Returns the op's outputs, and then every gradient.
  std::function<Tensors(const OpTestCase&)> run;
  /// How many times a value is rounded to the compute type on its longest way through the op.
  int roundings = 1;
  /// And how many more times by a GPU vendor's kernels, whose results are added up afterwards.
  int vendor_roundings = 0;
};

/// The one table of cases, for every set of kernels. Sizes are odd on purpose.
std::vector<OpCase> op_cases();
void add_attention_cases(std::vector<OpCase>& cases);
void add_loss_cases(std::vector<OpCase>& cases);

/// Fails the test unless a trial's results are within so many roundings of the twin's in fp32.
void expect_near_reference(const OpCase& op, const OpTestCase& trial, const Tensors& actual,
                           int roundings);

}  // namespace burnish::testing
