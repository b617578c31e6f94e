#pragma once

#include "burnish/kernels/arguments.h"
#include "burnish/ops/runtime/tensor.h"

namespace burnish::ops {

/// Counter-based dropout: whether an element is kept is a hash of its token's key, the site in the
/// model and the column. No mask or RNG state is stored, and the mask does not depend on the batch
/// layout.
struct Dropout {
  double probability = 0;
  Tensor token_keys;  // int32 [tokens]; undefined outside training
  uint32_t site = 0;
  uint32_t offset = 0;  // as in kernels::DropoutSeeds, for a rank that holds a shard

  [[nodiscard]] bool active() const { return probability > 0 && token_keys.defined(); }
  [[nodiscard]] kernels::DropoutSeeds seeds() const;
  /// The reference implementation's mask: fp32 [tokens, columns], each 0 or 1 / (1 - probability).
  [[nodiscard]] Tensor keep_mask(const Tensor& columns, uint32_t site_offset = 0) const;
};

/// x is [tokens, features].
Tensor dropout(const Tensor& x, const Dropout& dropout);
Tensor dropout_reference(const Tensor& x, const Dropout& dropout);

/// sum += dropout(x), recording no gradient.
void add_dropout(const Tensor& sum, const Tensor& x, const Dropout& dropout);

}  // namespace burnish::ops
