#include "burnish/ops/runtime/dispatch.h"

#include <array>
#include <atomic>
#include <cstdlib>
#include <future>
#include <mutex>
#include <tuple>

#include "burnish/core/error.h"
#include "burnish/ops/runtime/device.h"
#include "burnish/ops/runtime/self_check.h"

namespace burnish::ops {
namespace {

using kernels::cpu::Kernels;

/// In the order of Op.
constexpr std::array kOpNames{"gemm",
                              "column_sum",
                              "norm",
                              "rope",
                              "activation",
                              "dropout",
                              "cross_entropy",
                              "divergence",
                              "attention",
                              "cached_attention",
                              "adamw",
                              "sum_of_squares",
                              "add_rounded",
                              "moment_codes",
                              "quantized",
                              "fp8",
                              "fp8_blocks",
                              "expert_rows",
                              "convolution",
                              "scan",
                              "sparse_attention",
                              "fake_quant"};
constexpr auto kUsualOps = static_cast<size_t>(Op::kQuantized);

/// For each op, why its kernel must not run, or nothing.
using Faults = std::array<std::string, kOpNames.size()>;

const Kernels* kernels_named(std::string_view name) {
  if (name == "plain") return nullptr;
  for (const Kernels* build : kernels::cpu::available()) {
    if (name == build->table.name) return build;
  }
  reject("This CPU cannot run kernels named '{}'. Set BURNISH_KERNELS to one of: {}, plain.", name,
         joined(available_kernels()));
}

std::atomic<const Kernels*>& chosen() {
  static std::atomic<const Kernels*> choice = [] {
    const char* name = std::getenv("BURNISH_KERNELS");
    return name != nullptr && *name != '\0' ? kernels_named(name)
                                            : kernels::cpu::available().front();
  }();
  return choice;
}

const kernels::KernelTable* table_for(at::Device device) {
  if (!device.is_cpu()) return gpu_kernels(device);
  // A backward pass needs kernels even if the twins were chosen after its forward pass.
  const Kernels* build = cpu_kernels();
  return &(build != nullptr ? build : kernels::cpu::available().front())->table;
}

bool offered(Op op, at::Device device, at::ScalarType type) {
  const bool narrow = type == at::kBFloat16 || type == at::kHalf;
  if (cpu_kernels() == nullptr || (!narrow && type != at::kFloat)) return false;
  if (op == Op::kGemm && (device.is_cpu() || is_gpu(device))) return true;
  if (op >= Op::kExpertRows && !device.is_cpu()) return false;
  if (is_gpu(device) && op >= Op::kFp8) return type == at::kBFloat16;
  if (is_gpu(device) && (op == Op::kAttention || op == Op::kCachedAttention)) return narrow;
  const kernels::KernelTable* table = table_for(device);
  return table != nullptr && (type != at::kHalf || table->supports_f16);
}

/// Set on a thread that runs self-checks: whether its ops take their kernels.
thread_local std::optional<bool> checking;

Faults check_all(size_t first, size_t end, at::Device device, at::ScalarType type,
                 int64_t head_dim) {
  Faults faults;
  for (size_t index = first; index < end; ++index) {
    const auto op = static_cast<Op>(index);
    if (!offered(op, device, type)) continue;
    faults.at(index) =
        self_check(op, device, type, head_dim, [](bool kernel) { checking = kernel; });
  }
  return faults;
}

const std::string& fault_of(Op asked, at::Device device, at::ScalarType type,
                            int64_t head_dim = 0) {
  const auto index = static_cast<size_t>(asked);
  const bool alone = index >= kUsualOps || head_dim > 0;
  const size_t first = alone ? index : 0;
  const size_t end = alone ? index + 1 : kUsualOps;
  using Key = std::tuple<const kernels::KernelTable*, at::DeviceType, at::DeviceIndex,
                         at::ScalarType, size_t, int64_t>;
  static std::mutex mutex;
  static std::map<Key, Faults> known;
  const Key key{table_for(device), device.type(), device.index(), type, first, head_dim};
  std::unique_lock lock(mutex);
  if (const auto found = known.find(key); found != known.end()) return found->second.at(index);
  // A thread of its own is free of the caller's autocast, tracing, hooks and gradient mode.
  const Faults& faults =
      known
          .emplace(
              key,
              std::async(std::launch::async, check_all, first, end, device, type, head_dim).get())
          .first->second;
  lock.unlock();
  const std::string heads = head_dim > 0 ? formatted(" with heads of {}", head_dim) : "";
  for (size_t op = 0; op < faults.size(); ++op) {
    if (faults.at(op).empty()) continue;
    TORCH_WARN(
        formatted("Burnish's {} kernel failed its check on {} in {}{}, so its slower plain "
                  "twin runs instead. The check found: {}",
                  kOpNames.at(op), device.str(), c10::toString(type), heads, faults.at(op)));
  }
  return faults.at(index);
}

}  // namespace

bool has_fused_kernel(Op op, at::Device device, at::ScalarType type) {
  if (!offered(op, device, type)) return false;
  return checking ? *checking : fault_of(op, device, type).empty();
}

bool flash_head_dim_ok(Op op, at::Device device, at::ScalarType type, int64_t head_dim) {
  return checking.has_value() || fault_of(op, device, type, head_dim).empty();
}

KernelGuard::KernelGuard(const Tensor& tensor, const char* caller)
    : span_(caller), operands_(tensor.device()), table_(table_for(tensor.device())) {
  if (table_ == nullptr)
    throw_invalid_argument("there are no kernels for {}", tensor.device().str());
  if (!tensor.is_cpu()) guard_.reset_device(tensor.device());
}

KernelReport kernel_report(at::Device device, at::ScalarType type) {
  device = empty({0}, device).device();  // with its index
  const kernels::KernelTable* table = cpu_kernels() != nullptr ? table_for(device) : nullptr;
  KernelReport report{.kernels = table != nullptr ? table->name : "plain"};
  for (size_t index = 0; index < kUsualOps; ++index) {
    const auto op = static_cast<Op>(index);
    const char* name = kOpNames.at(index);
    // The residual stream and the gradients are fp32 whatever the model computes in.
    for (const at::ScalarType used : {at::kFloat, type}) {
      if (offered(op, device, used) && !has_fused_kernel(op, device, used)) {
        report.failed[name] = fault_of(op, device, used);
      }
    }
    const bool runs = offered(op, device, type) && !report.failed.contains(name);
    (runs ? report.fused : report.fallbacks).emplace_back(name);
  }
  return report;
}

const Kernels* cpu_kernels() { return chosen(); }

void use_kernels(std::string_view name) { chosen() = kernels_named(name); }

std::vector<std::string> available_kernels() {
  std::vector<std::string> names;
  for (const Kernels* build : kernels::cpu::available()) names.emplace_back(build->table.name);
  return names;
}

}  // namespace burnish::ops
