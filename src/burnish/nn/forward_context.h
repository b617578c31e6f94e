#pragma once

#include <map>
#include <memory>

#include "burnish/comm/group.h"
#include "burnish/nn/attention/slot_mapping.h"
#include "burnish/nn/moe/expert_load.h"
#include "burnish/ops/attention/attention.h"
#include "burnish/ops/attention/documents.h"
#include "burnish/ops/quant/fake_quant.h"
#include "burnish/ops/quant/fp8.h"

namespace burnish::nn {

/// What generation keeps of earlier tokens. Each layer has one of the two, and the other is
/// undefined.
struct KvCache {
  Tensors layers;  // [slots, cache_width]
  Tensors states;  // fp32 [rows, state_size]
};

class Linear;
/// Is shown each linear layer with its input.
using LinearInputHook = std::function<void(const Linear&, const Tensor&)>;

/// What all layers of one forward pass share, on the model's device.
struct ForwardContext {
  at::ScalarType dtype = at::kFloat;
  Tensor dropout_keys;  // undefined where dropout is off
  ops::Fp8 fp8;
  ops::FakeQuant fake_quant;
  int64_t mlp_tile_tokens = 0;  // the most that an MLP works on at once, if it keeps nothing
  comm::Group tensor_group;
  comm::Group expert_group;
  ExpertLoad* expert_load = nullptr;  // only in training
  Tensor repeats;                     // the batch's, if there is a load
  Tensor skip_mask;                   // bool, if the results of some tokens are not needed
  Tensor input_ids;                   // their ids, if a router needs them
  Tensor image_mask;                  // bool, if some tokens go to the experts of pictures
  const LinearInputHook* input_hook = nullptr;

  /// What only the mixing of tokens needs.
  struct MixerContext {
    Tensors cos_sin;  // for each of the model's rotaries
    std::map<AttentionWindow, ops::ColumnMask> masks;
    Tensor positions;          // only if a layer needs them
    ops::Documents documents;  // likewise, and of all context ranks' tokens
    SlotMapping slot_mapping;  // only if a layer needs it
    const KvCache* cache = nullptr;
    Tensor cache_slots;  // where each token's key and value go
    Tensor state_rows;   // and each document's state
    bool decoding = false;
    // Where the context is split: the way to all keys, this rank's tokens among them, and their
    // noise keys before the queries'.
    ops::KvAllGather kv_exchange;
    Tensor local_tokens;
    Tensor dropout_keys;
    ops::Weight prefix;  // if there is one, its copies' keys come first in each mask
    int64_t prefix_copies = 0;
  };
  std::shared_ptr<const MixerContext> mixer;

  /// For work that takes each token by itself, and only some of them.
  [[nodiscard]] ForwardContext select_tokens(
      const std::function<Tensor(const Tensor&)>& pick) const {
    ForwardContext own = *this;
    own.mixer.reset();
    for (Tensor* rows :
         {&own.dropout_keys, &own.repeats, &own.input_ids, &own.skip_mask, &own.image_mask}) {
      if (rows->defined()) *rows = pick(*rows);
    }
    return own;
  }

  /// Inside a block.
  [[nodiscard]] ops::Dropout dropout(double probability, uint32_t site) const {
    return {probability, dropout_keys, site};
  }
  /// Between blocks, where a tensor rank has only its own tokens.
  [[nodiscard]] ops::Dropout residual_dropout(double probability, uint32_t site) const {
    return {probability, tensor_group.local_shard(dropout_keys), site};
  }
};

}  // namespace burnish::nn
