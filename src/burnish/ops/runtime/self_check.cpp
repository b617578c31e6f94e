#include "burnish/ops/runtime/self_check.h"

#include <ATen/Context.h>

#include "burnish/core/error.h"
#include "burnish/ops/runtime/op_test_case.h"

namespace burnish::ops {

std::string run_self_check(const OpDescriptor& op, at::Device device, at::ScalarType dtype,
                           int64_t head_dim, void (*enable_kernels)(bool)) {
  // Well above rounding error, since a false alarm costs speed, and far below a real bug's error.
  const double tolerance = 0x1p-13 + 6 * unit_roundoff(dtype);
  // One size for the vectorized path over several warps, and one for the scalar path.
  std::vector<CheckSizes> all_sizes{{.cols = 328, .head_dim = 64}, {.cols = 13, .head_dim = 128}};
  if (head_dim > 0) all_sizes = {{.cols = 0, .head_dim = head_dim}};

  const at::NoTF32Guard exact_fp32;
  try {
    for (const CheckSizes sizes : all_sizes) {
      const auto run = [&](const OpTestCase& test_case) {
        enable_kernels(!test_case.reference);
        RandomInputs inputs(test_case);
        return op.self_check(inputs, sizes);
      };
      const Tensors expected = run({dtype, at::kFloat, true});
      const Tensors actual = run({dtype, dtype, false, device});
      for (size_t i = 0; i < expected.size(); ++i) {
        const double error = relative_error(actual.at(i), expected[i]);
        if (error > tolerance)
          return formatted("result {} has a relative error of {:.2g}.", i, error);
      }
    }
  } catch (const std::exception& error) {
    const std::string_view text = error.what();
    return formatted("an error, \"{}\".", text.substr(0, text.find('\n')));
  }
  return {};
}

}  // namespace burnish::ops
