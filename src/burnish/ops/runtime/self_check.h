#pragma once

#include <string>

#include "burnish/ops/runtime/registry.h"

namespace burnish::ops {

/// Compares an op's kernel with its fallback on the CPU in fp32, forward and backward. Returns a
/// description of the failure, or an empty string. `enable_kernels` switches this thread's dispatch
/// between the two. Attention is checked at `head_dim`, or if that is 0, at 64 and 128.
std::string run_self_check(const OpDescriptor& op, at::Device device, at::ScalarType dtype,
                           int64_t head_dim, void (*enable_kernels)(bool));

}  // namespace burnish::ops
