#pragma once

#include <c10/core/Event.h>

#include <chrono>
#include <optional>
#include <vector>

#include "burnish/kernels/table.h"
#include "burnish/ops/runtime/tensor.h"

/// Moves values to and from a device without making the host wait for it.
namespace burnish::ops {

/// A GPU is a device with CUDA's ways: work is queued on streams, host memory can be pinned, and
/// ATen has flash attention and GEMMs with fp32 results. All others but the CPU run the twins.
bool is_gpu(at::Device device);
/// Has a plug-in's device treated as a GPU. `table` may be null, and must last.
void register_gpu(at::DeviceType type, const kernels::KernelTable* table);
/// Null if there are no kernels of our own for the device.
const kernels::KernelTable* gpu_kernels(at::Device device);

/// Uninitialised host memory that a GPU can copy to and from while the host goes on.
Tensor empty_pinned(at::IntArrayRef shape, at::ScalarType type, at::Device device);

/// A copy of `count` host values. For a GPU it is queued, from pinned memory.
Tensor upload(const void* values, int64_t count, at::ScalarType type, at::Device device);
template <class T>
Tensor to_tensor(const std::vector<T>& values, at::Device device) {
  return upload(values.data(), std::ssize(values), c10::CppTypeToScalarType<T>::value, device);
}

/// A tensor on its way to the host. The tensor must not be changed afterwards.
class AsyncHostCopy {
 public:
  explicit AsyncHostCopy(const Tensor& tensor);
  /// Contiguous. On a GPU this waits only for the work that was queued before the download.
  [[nodiscard]] Tensor get() const;

 private:
  Tensor tensor_;
  std::shared_ptr<c10::Event> copied_;
};

/// Times the work that is queued between its making and `stop`.
class DeviceTimer {
 public:
  explicit DeviceTimer(at::Device device);
  void stop();
  [[nodiscard]] bool is_on_device() const { return started_ != nullptr; }
  /// Off a GPU this is the time until now, so read the work's results first.
  [[nodiscard]] double seconds() const;

 private:
  at::Device device_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::shared_ptr<c10::Event> started_;
  std::shared_ptr<c10::Event> stopped_;
};

struct MemoryUsage {
  int64_t used_bytes = 0;

  std::optional<int64_t> limit_bytes;  // what this process could hold; unset if it is not known
};

/// The process's own for the CPU, and zeros for a device that does not tell.
MemoryUsage memory_usage(at::Device device);
/// The same for one of a machine's ranks, which share the CPU's memory evenly.
MemoryUsage memory_usage_per_rank(at::Device device, int64_t local_ranks);
int64_t peak_memory_bytes(at::Device device);

}  // namespace burnish::ops
