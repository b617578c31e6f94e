#pragma once

#include <memory>

#include "burnish/ops/runtime/tensor.h"
#include "burnish/store/files.h"

namespace burnish::optim {

/// Where an optimizer's state is kept between updates.
struct Offload {
  enum Target : uint8_t { kNone, kHost, kDisk };
  Target target = kNone;
  store::Path folder;  // for kDisk

  [[nodiscard]] bool is_off_device(at::Device device) const {
    return target == kDisk || (target == kHost && !device.is_cpu());
  }
};

/// A flat buffer for a device, which starts as zeros and may be kept off it.
class OffloadBuffer {
 public:
  OffloadBuffer(int64_t size, const at::TensorOptions& options, const Offload& offload);

  /// A range, on the device or `as_kept`. It is the buffer's own memory where it can be.
  [[nodiscard]] Tensor read(int64_t first, int64_t count, bool as_kept = false) const;
  /// Where a range that is about to be put back may be made.
  [[nodiscard]] Tensor staging(int64_t first, int64_t count) const;
  void write(int64_t first, const Tensor& values) const;

 private:
  at::TensorOptions options_;
  Tensor memory_;
  std::shared_ptr<store::ScratchFile> file_;
};

/// A running mean for each weight of a flat range. It is worked on in fp32, however it is held.
/// Copies share the memory.
class MomentBuffer {
 public:
  enum Format : uint8_t { kFp32, kQuantized, kQuantizedSquares };  // ops/moment_codes.h

  MomentBuffer(int64_t size, Format form, at::Device device, const Offload& offload);
  static int64_t bytes(int64_t size, Format form);

  /// Any range. As for a shelf, a change to the result may or may not change the moment.
  [[nodiscard]] Tensor read(int64_t first, int64_t count, bool as_kept = false) const;
  /// Codes are written in whole blocks, and `seed` keys their rounding.
  void write(int64_t first, const Tensor& values, uint32_t seed = 0) const;

 private:
  Format format_;
  OffloadBuffer values_;
  std::optional<OffloadBuffer> scales_;
};

}  // namespace burnish::optim
