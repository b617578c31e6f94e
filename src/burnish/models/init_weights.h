#pragma once

#include "burnish/models/family.h"
#include "burnish/models/io/weight_bindings.h"
#include "burnish/nn/decoder.h"

/// Weights that come from a seed. Each depends on its name, and not on the device or the threads.
namespace burnish::models {

/// Normal with `spread` as the deviation, or else uniform within it.
Tensor random_init(const WeightBinding& binding, uint64_t seed, bool gaussian, double spread);

/// The distributions of transformers: matrices normal, norms one, biases and a padding row zero.
void init_weights(nn::Decoder& model, const Family& family, double spread, uint64_t seed);

/// Copies all weights into a model that differs only by its mesh, or by more rows in its tables.
void copy_weights(nn::Decoder& from, nn::Decoder& to, uint64_t seed);

}  // namespace burnish::models
