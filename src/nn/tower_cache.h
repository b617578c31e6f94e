#pragma once

#include "burnish/ops/device.h"
#include "burnish/store/files.h"

namespace burnish::nn {

/// A frozen tower's outputs, a file for each picture. Ranks share the folder, since each meets
/// other rows in each epoch. It is only a help, so a write that fails is no failure.
class TowerCache {
 public:
  /// The folder must hold nothing from other weights. This rank writes at most `room` bytes.
  TowerCache(store::Path folder, int64_t room) : folder_(std::move(folder)), room_(room) {}

  [[nodiscard]] bool has(uint64_t key);
  /// Undefined unless it has rows of this shape and type.
  [[nodiscard]] Tensor find(uint64_t key, at::IntArrayRef shape, const at::TensorOptions& options);
  /// They are written by the next look, so that the host need not wait for a GPU now.
  void keep(uint64_t key, const Tensor& rows);

 private:
  [[nodiscard]] store::Path path_of(uint64_t key) const;
  void write_waiting();

  store::Path folder_;
  int64_t room_;
  std::vector<std::pair<uint64_t, ops::Download>> waiting_;
};

}  // namespace burnish::nn
