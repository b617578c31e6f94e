#pragma once

#include "burnish/models/family.h"
#include "burnish/models/io/weight_bindings.h"
#include "burnish/nn/decoder.h"

/// Weight initialization. A tensor's values depend on the seed and its name, and not on the device
/// or the thread count.
namespace burnish::models {

/// N(0, scale^2) if `gaussian`, else U(-scale, scale).
Tensor random_init(const WeightBinding& binding, uint64_t seed, bool gaussian, double scale);

/// As in transformers: matrices N(0, scale^2), norm weights 1, biases and the padding row 0.
void init_weights(nn::Decoder& model, const Family& family, double scale, uint64_t seed);

/// Copies all weights into a model that differs only in its mesh or by a larger vocab_size.
void copy_weights(nn::Decoder& from, nn::Decoder& to, uint64_t seed);

}  // namespace burnish::models
