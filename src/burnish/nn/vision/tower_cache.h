#pragma once

#include "burnish/ops/runtime/device.h"
#include "burnish/store/files.h"

namespace burnish::nn {

/// Caches a frozen vision tower's outputs on disk, one file per image. Ranks share the folder,
/// since each sees different examples in each epoch. A failed write only stops further writes.
class VisionTowerCache {
 public:
  /// The folder must hold no outputs of other weights. This rank writes at most `max_bytes`.
  VisionTowerCache(store::Path folder, int64_t max_bytes)
      : folder_(std::move(folder)), bytes_left_(max_bytes) {}

  [[nodiscard]] bool contains(uint64_t key);
  /// Returns an undefined tensor unless an entry of this shape and dtype exists.
  [[nodiscard]] Tensor find(uint64_t key, at::IntArrayRef shape, const at::TensorOptions& options);
  /// The file is written at the next lookup, so that the host need not wait for the GPU now.
  void insert(uint64_t key, const Tensor& rows);

 private:
  [[nodiscard]] store::Path path_of(uint64_t key) const;
  void flush();

  store::Path folder_;
  int64_t bytes_left_;
  std::vector<std::pair<uint64_t, ops::AsyncHostCopy>> pending_;
};

}  // namespace burnish::nn
