#pragma once

#include <string>

#include "burnish/ops/runtime/dispatch.h"

namespace burnish::ops {

/// Runs an op's kernel on small inputs, forward and backward, beside its twin on the CPU in fp32.
/// Returns what is wrong, or nothing. `take_kernel` switches this thread's ops between the two.
/// Attention is tried with heads of `head_dim`, or if that is 0 with the commonest sizes.
std::string self_check(Op op, at::Device device, at::ScalarType type, int64_t head_dim,
                       void (*take_kernel)(bool));

/// Flash attention has a kernel for each range of head sizes, and a GPU may lack some. Whether that
/// for `head_dim` passed its self-check, which runs at the first call. `op` must be `fused`.
bool flash_head_dim_ok(Op op, at::Device device, at::ScalarType type, int64_t head_dim);

}  // namespace burnish::ops
