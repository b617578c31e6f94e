#pragma once

#include "burnish/ops/runtime/device.h"
#include "burnish/store/files.h"

namespace burnish::nn {

/// A frozen tower's outputs, a file for each picture. Ranks share the folder, since each meets
/// other rows in each epoch. It is only a help, so a write that fails is no failure.
class VisionTowerCache {
 public:
  /// The folder must hold nothing from other weights. This rank writes at most `room` bytes.
  VisionTowerCache(store::Path folder, int64_t room)
      : folder_(std::move(folder)), bytes_left_(room) {}

  [[nodiscard]] bool contains(uint64_t key);
  /// Undefined unless it has rows of this shape and type.
  [[nodiscard]] Tensor find(uint64_t key, at::IntArrayRef shape, const at::TensorOptions& options);
  /// They are written by the next look, so that the host need not wait for a GPU now.
  void insert(uint64_t key, const Tensor& rows);

 private:
  [[nodiscard]] store::Path path_of(uint64_t key) const;
  void flush();

  store::Path folder_;
  int64_t bytes_left_;
  std::vector<std::pair<uint64_t, ops::AsyncHostCopy>> pending_;
};

}  // namespace burnish::nn
