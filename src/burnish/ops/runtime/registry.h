#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "burnish/ops/runtime/tensor.h"

/// The registry of fused ops. Dispatch, the self-checks and the kernel report all read it.
namespace burnish::ops {

/// An op's forward and backward kernels are checked together, and fall back together. The order
/// means nothing. Each op needs a row in registry.cpp, which does not compile without one.
enum class Op : uint8_t {
  kActivation,
  kAdamW,
  kAttention,
  kCachedAttention,
  kCausalConv1d,
  kColumnSum,
  kCrossEntropy,
  kDivergence,
  kDropout,
  kExpertRows,
  kFakeQuant,
  kFp8,
  kFp8Blocks,
  kGemm,
  kNorm,
  kQuantized,
  kQuantizedMoment,
  kRope,
  kScan,
  kSparseAttention,
  kStochasticAdd,
  kSumOfSquares,
  kCount,
};

/// The compute dtypes for which one backend has an op's kernel.
struct KernelSupport {
  bool fp32 = false;
  bool bf16 = false;
  bool fp16 = false;
  /// The kernel is the GPU vendor's, through ATen, and so needs no KernelTable.
  bool from_vendor = false;

  [[nodiscard]] constexpr bool has(at::ScalarType dtype) const {
    return (dtype == at::kFloat && fp32) || (dtype == at::kBFloat16 && bf16) ||
           (dtype == at::kHalf && fp16);
  }
};

enum class CheckTime : uint8_t {
  kStartup,   // with all such ops, when a device and dtype are first used; these are reported
  kFirstUse,  // alone, because few runs need the op
};

class RandomInputs;

/// The sizes for one run of a self-check.
struct CheckSizes {
  int64_t cols;
  int64_t head_dim;
};

struct OpDescriptor {
  Op op;
  std::string_view name;  // appears in warnings, in `burnish doctor` and in run records
  KernelSupport cpu;
  KernelSupport gpu;
  CheckTime checked;
  /// Runs the op forward and backward on small inputs, and returns all results. It is called with
  /// kernels on and with kernels off, and the two must agree.
  Tensors (&self_check)(RandomInputs& inputs, CheckSizes sizes);
  /// What runs without the kernel, to complete "falls back to ...".
  std::string_view fallback;
};

std::span<const OpDescriptor> op_descriptors();
const OpDescriptor& descriptor_of(Op op);

}  // namespace burnish::ops
