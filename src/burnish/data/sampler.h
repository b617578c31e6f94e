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
  bool drop_last = false;  // drops an epoch's last batch if it is incomplete
  uint64_t seed = 0;
  int64_t repeats = 1;  // consecutive steps that get the same indices
};

/// Gives the dataset indices of each optimizer step as a pure function of the step, so resuming
/// needs no state. The order matches transformers' Trainer for the same seed.
class Sampler {
 public:
  Sampler(int64_t size, const SamplerOptions& options);

  [[nodiscard]] int64_t steps_per_epoch() const;
  /// The fractional number of epochs completed after this many steps.
  [[nodiscard]] double epochs_after(int64_t steps) const;
  /// `step` counts from 0. The span is valid until the next call.
  std::span<const int64_t> indices(int64_t step);

 private:
  SamplerOptions options_;
  int64_t size_;
  int64_t used_size_;
  int64_t epoch_ = -1;
  /// This epoch's permutation, shared between copies of the sampler.
  std::shared_ptr<store::MappedArray<int64_t>> order_;
};

}  // namespace burnish::data
