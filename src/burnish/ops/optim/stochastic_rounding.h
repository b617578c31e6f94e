#pragma once

#include "burnish/core/hash.h"
#include "burnish/ops/runtime/tensor.h"

namespace burnish::ops {

/// Hands out a seed for each rounding, the same ones whenever it starts from the same key.
class StochasticRounding {
 public:
  explicit StochasticRounding(uint64_t key = 0) : key_(key) {}
  uint32_t next_seed() { return Hash().add(key_).add(counter_++).value32(); }

 private:
  uint64_t key_;
  uint64_t counter_ = 0;
};

/// sum += x, for a contiguous bf16 `sum` and fp32 `x`. Each result goes to one of the two bf16
/// values beside it, with chances that make it right on average. Rounding to the nearest would lose
/// every addend below 1/512 of the sum.
void stochastic_add(const Tensor& sum, const Tensor& x, uint32_t seed);

}  // namespace burnish::ops
