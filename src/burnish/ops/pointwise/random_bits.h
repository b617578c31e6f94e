#pragma once

#include "burnish/ops/runtime/tensor.h"

/// The reference implementation of the kernels' counter-based RNG. A uint32 is held in an int64.
namespace burnish::ops {

constexpr int64_t kWordMask = 0xffffffff;

Tensor mix_words(Tensor words);
/// Random bits for seeds and element indices, which broadcast.
Tensor random_bits(const Tensor& seeds, const Tensor& indices);
/// Random bits for each element of a flat tensor.
Tensor random_bits_like(const Tensor& flat, uint32_t seed);

}  // namespace burnish::ops
