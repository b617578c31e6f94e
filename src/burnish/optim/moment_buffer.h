#pragma once

#include <memory>

#include "burnish/ops/runtime/tensor.h"
#include "burnish/store/files.h"

namespace burnish::optim {

/// Where the optimizer state lives between steps.
struct Offload {
  enum Target : uint8_t { kNone, kHost, kDisk };
  Target target = kNone;
  store::Path folder;  // for kDisk

  [[nodiscard]] bool is_off_device(at::Device device) const {
    return target == kDisk || (target == kHost && !device.is_cpu());
  }
};

/// A zero-initialized flat buffer for a device, which may be offloaded to the host or to disk.
class OffloadBuffer {
 public:
  OffloadBuffer(int64_t size, const at::TensorOptions& options, const Offload& offload);

  /// A range, on the device unless `skip_upload`. Where possible it is a view rather than a copy.
  [[nodiscard]] Tensor read(int64_t first, int64_t count, bool skip_upload = false) const;
  /// Device memory in which to build a range before `write`: a view where possible.
  [[nodiscard]] Tensor staging(int64_t first, int64_t count) const;
  void write(int64_t first, const Tensor& values) const;

 private:
  at::TensorOptions options_;
  Tensor memory_;
  std::shared_ptr<store::ScratchFile> file_;
};

/// One of the optimizer's moments, for a flat range of parameters. It is read and written in fp32,
/// and stored in fp32 or block-quantized to 8 bits. Copies share the memory.
class MomentBuffer {
 public:
  enum Format : uint8_t { kFp32, kQuantized, kQuantizedSquares };  // ops/optim/quantized_moment.h

  MomentBuffer(int64_t size, Format format, at::Device device, const Offload& offload);
  static int64_t bytes(int64_t size, Format format);

  /// Any range. The result may be a view or a copy, so changes to it must be passed to `write`.
  [[nodiscard]] Tensor read(int64_t first, int64_t count, bool skip_upload = false) const;
  /// A quantized moment is written in whole blocks, with stochastic rounding keyed by `seed`.
  void write(int64_t first, const Tensor& values, uint32_t seed = 0) const;

 private:
  Format format_;
  OffloadBuffer values_;
  std::optional<OffloadBuffer> scales_;
};

}  // namespace burnish::optim
