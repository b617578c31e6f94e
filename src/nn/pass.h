#pragma once

#include <map>
#include <string_view>

#include "burnish/comm/group.h"
#include "burnish/ops/attention.h"
#include "burnish/ops/fp8.h"

namespace burnish::nn {

/// The keys and values of earlier tokens: for each layer, [slots, 2 * kv_heads * head_dim].
struct KvCache {
  Tensors layers;
};

/// What all layers of one forward pass share, on the model's device.
struct Pass {
  at::ScalarType type = at::kFloat;
  Tensor angles;                             // undefined without rotary positions
  std::map<int64_t, ops::ColumnMask> masks;  // by window
  Tensor noise_keys;                         // undefined where dropout is off
  const KvCache* cache = nullptr;
  Tensor cache_slots;  // where each token's key and value go
  ops::Fp8 fp8;
  int64_t tile_tokens = 0;  // the most that an MLP works on at once, if it keeps nothing
  comm::Group tensor;
  // Where the context is split: the way to all keys, and their noise keys before the queries'.
  ops::KeyExchange keys;
  Tensor attention_noise_keys;

  /// Inside a block.
  [[nodiscard]] ops::Dropout dropout(double probability, uint32_t site) const {
    return {probability, noise_keys, site};
  }
  /// Between blocks, where a tensor rank has only its own tokens.
  [[nodiscard]] ops::Dropout stream_dropout(double probability, uint32_t site) const {
    return {probability, tensor.part_of(noise_keys), site};
  }
};

}  // namespace burnish::nn
