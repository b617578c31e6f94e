#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "burnish/store/mmap.h"

namespace burnish::data {

struct SamplerOptions {
  int64_t batch_size = 8;
  int64_t batches_per_step = 1;
  bool shuffle = true;
  bool drop_last = false;  // an epoch's last batch, if it is short
  uint64_t seed = 0;
  int64_t repeats = 1;  // successive updates that get the same rows
};

/// The rows of each update, as a function of its number alone, so resuming needs no state. The
/// order is the one that transformers' Trainer draws from the same seed.
class Sampler {
 public:
  Sampler(int64_t rows, const SamplerOptions& options);

  [[nodiscard]] int64_t steps_per_epoch() const;
  /// The share of epochs done after this many updates.
  [[nodiscard]] double epochs_after(int64_t updates) const;
  /// `update` counts from 0. The result lasts until the next call.
  std::span<const int64_t> indices(int64_t update);

 private:
  SamplerOptions options_;
  int64_t size_;
  int64_t used_size_;
  int64_t epoch_ = -1;
  std::shared_ptr<store::MappedArray<int64_t>>
      order_;  // a copy of the sampler may share an epoch's
};

}  // namespace burnish::data
