#include "burnish/ops/pointwise/random_bits.h"

#include <ATen/ops/arange.h>

namespace burnish::ops {

// The low bits of a product are the same whether its factors are signed or not.
Tensor mix_words(Tensor words) {
  words = (words.bitwise_xor(words.bitwise_right_shift(16)) * 0x7feb352d).bitwise_and(kWordMask);
  words = (words.bitwise_xor(words.bitwise_right_shift(15)) * static_cast<int32_t>(0x846ca68bU))
              .bitwise_and(kWordMask);
  return words.bitwise_xor(words.bitwise_right_shift(16));
}

Tensor random_bits(const Tensor& seeds, const Tensor& indices) {
  const Tensor steps = indices.to(at::kLong) * static_cast<int32_t>(0x9e3779b9U);
  return mix_words((seeds + steps).bitwise_and(kWordMask));
}

Tensor random_bits_like(const Tensor& flat, uint32_t seed) {
  const auto options = flat.options().dtype(at::kLong);
  return random_bits(empty({1}, options).fill_(int64_t{seed}), at::arange(flat.numel(), options));
}

}  // namespace burnish::ops
