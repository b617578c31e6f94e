#pragma once

#include "burnish/ops/runtime/tensor.h"

/// The twin of the kernels' random numbers. An unsigned 32-bit word is held in an int64.
namespace burnish::ops {

constexpr int64_t kWordMask = 0xffffffff;

Tensor mix_words(Tensor words);
/// Random words, given seeds and the places that they are for. The two broadcast.
Tensor random_bits(const Tensor& seeds, const Tensor& places);
/// A random word for each element of a flat tensor.
Tensor random_bits_like(const Tensor& flat, uint32_t seed);

}  // namespace burnish::ops
