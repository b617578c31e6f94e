#pragma once

#include <c10/core/DeviceGuard.h>

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "burnish/kernels/cpu/kernels.h"
#include "burnish/ops/runtime/operands.h"
#include "burnish/ops/runtime/profiling.h"

/// Chooses between an op's kernel and its plain twin.
namespace burnish::ops {

/// What is checked, and falls back, as one: forward and backward together.
enum class Op : uint8_t {
  kGemm,
  kColumnSum,
  kNorm,
  kRope,
  kActivation,
  kDropout,
  kCrossEntropy,
  kDivergence,
  kAttention,
  kCachedAttention,
  kAdamW,
  kSumOfSquares,
  kStochasticAdd,
  kQuantizedMoment,
  // Few runs use those from here on, so each is checked only when it is asked for.
  kQuantized,
  // Many GPUs lack these.
  kFp8,
  kFp8Blocks,
  // Only CPUs have these.
  kExpertRows,
  kCausalConv1d,
  kScan,
  kSparseAttention,
  kFakeQuant,
};

/// Whether the op has a kernel for this device and type that passed its self-check. The first call
/// for a device and type runs the checks, and warns of any that fail.
bool has_fused_kernel(Op op, at::Device device, at::ScalarType type);
inline bool has_fused_kernel(Op op, const Tensor& like) {
  return has_fused_kernel(op, like.device(), like.scalar_type());
}

/// The kernels of a tensor's device, which is the current one while this lives:
/// `KernelsOn(x)->norm(...)`.
class KernelGuard {
 public:
  explicit KernelGuard(const Tensor& tensor, const char* caller = __builtin_FUNCTION());
  const kernels::KernelTable* operator->() const { return table_; }

 private:
  ProfilerRange span_;
  c10::OptionalDeviceGuard guard_;
  OperandDeviceGuard operands_;
  const kernels::KernelTable* table_;
};

/// What a model that computes in some type runs on a device, by the ops' names.
struct KernelReport {
  std::string kernels;  // the set's name, or "plain"
  std::vector<std::string> fused;
  std::vector<std::string> fallbacks;
  std::map<std::string, std::string> failed;  // those twins that stand in for a kernel, and why
};

KernelReport kernel_report(at::Device device, at::ScalarType type);

/// The CPU kernels in use: the fastest, unless `use_kernels` or BURNISH_KERNELS names others.
const kernels::cpu::Kernels* cpu_kernels();
/// Takes one of `available_kernels`, or "plain" for the twins on every device.
void use_kernels(std::string_view name);
std::vector<std::string> available_kernels();

}  // namespace burnish::ops
