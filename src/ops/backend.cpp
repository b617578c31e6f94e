#include "burnish/ops/backend.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>

#include "burnish/core/error.h"

namespace burnish::ops {
namespace {

using kernels::cpu::Kernels;

const Kernels* kernels_named(std::string_view name) {
  if (name == "plain") return nullptr;
  for (const Kernels* build : kernels::cpu::available()) {
    if (name == build->name) return build;
  }
  refuse("This CPU cannot run kernels named '{}'. Set BURNISH_KERNELS to one of: {}, plain.", name,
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

bool has_kernel_type(const Tensor& tensor) {
  return tensor.scalar_type() == at::kFloat || tensor.scalar_type() == at::kBFloat16;
}

}  // namespace

const Kernels* kernels_for(const Tensor& tensor) {
  return tensor.is_cpu() && has_kernel_type(tensor) ? cpu_kernels() : nullptr;
}

const Kernels* cpu_kernels() { return chosen(); }

void use_kernels(std::string_view name) { chosen() = kernels_named(name); }

std::vector<std::string> available_kernels() {
  std::vector<std::string> names;
  for (const Kernels* build : kernels::cpu::available()) names.emplace_back(build->name);
  return names;
}

kernels::Matrix matrix(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  if (tensor.dim() != 2 || (tensor.stride(1) != 1 && tensor.size(1) > 1 && tensor.size(0) > 0) ||
      !has_kernel_type(tensor)) {
    misuse("a kernel needs contiguous fp32 or bf16 rows, but got {} with shape {} and strides {}",
           c10::toString(tensor.scalar_type()), listed(tensor.sizes()), listed(tensor.strides()));
  }
  const bool wide = tensor.scalar_type() == at::kFloat;
  return {tensor.data_ptr(), wide ? kernels::Dtype::kF32 : kernels::Dtype::kBf16, tensor.stride(0)};
}

Tensor with_dense_rows(const Tensor& tensor) {
  return !tensor.defined() || tensor.stride(-1) == 1 ? tensor : tensor.contiguous();
}

void* dense_data(const Tensor& tensor, at::ScalarType type) {
  if (!tensor.defined()) return nullptr;
  if (!tensor.is_contiguous() || tensor.scalar_type() != type) {
    misuse("a kernel needs a contiguous {} tensor, but got {} with strides {}", c10::toString(type),
           c10::toString(tensor.scalar_type()), listed(tensor.strides()));
  }
  return tensor.data_ptr();
}

void expect_shape(std::string_view what, const Tensor& tensor, at::IntArrayRef shape) {
  if (!tensor.defined()) return;
  const auto fits = [](int64_t size, int64_t wanted) { return wanted == -1 || size == wanted; };
  if (std::ranges::equal(tensor.sizes(), shape, fits)) return;
  misuse("{}: expected shape {}, but got {}", what, listed(shape), listed(tensor.sizes()));
}

void expect_like(std::string_view what, const Tensor& tensor, const Tensor& like) {
  if (!tensor.defined()) return;
  if (tensor.scalar_type() == like.scalar_type() && tensor.device() == like.device()) return;
  misuse("{}: expected {} on {}, but got {} on {}", what, c10::toString(like.scalar_type()),
         like.device().str(), c10::toString(tensor.scalar_type()), tensor.device().str());
}

}  // namespace burnish::ops
