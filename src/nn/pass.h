#pragma once

#include <map>
#include <memory>

#include "burnish/comm/group.h"
#include "burnish/nn/expert_load.h"
#include "burnish/nn/lineage.h"
#include "burnish/ops/attention.h"
#include "burnish/ops/documents.h"
#include "burnish/ops/fake_quant.h"
#include "burnish/ops/fp8.h"

namespace burnish::nn {

/// What generation keeps of earlier tokens. Each layer has one of the two, and the other is
/// undefined.
struct KvCache {
  Tensors layers;  // [slots, cache_width]
  Tensors states;  // fp32 [rows, state_size]
};

class Linear;
/// Is shown each linear layer with its input.
using InputWatch = std::function<void(const Linear&, const Tensor&)>;

/// What all layers of one forward pass share, on the model's device.
struct Pass {
  at::ScalarType type = at::kFloat;
  Tensor noise_keys;  // undefined where dropout is off
  ops::Fp8 fp8;
  ops::FakeQuant rounding;
  int64_t tile_tokens = 0;  // the most that an MLP works on at once, if it keeps nothing
  comm::Group tensor;
  comm::Group experts;
  ExpertLoad* load = nullptr;  // only in training
  Tensor repeats;              // the batch's, if there is a load
  Tensor unread;               // bool, if the results of some tokens are not needed
  Tensor tokens;               // their ids, if a router needs them
  Tensor pictured;             // bool, if some tokens go to the experts of pictures
  const InputWatch* watch = nullptr;

  /// What only the mixing of tokens needs.
  struct Mixing {
    Tensors angles;  // for each of the model's rotaries
    std::map<Reach, ops::ColumnMask> masks;
    Tensor positions;          // only if a layer needs them
    ops::Documents documents;  // likewise, and of all context ranks' tokens
    Lineage lineage;           // only if a layer needs it
    const KvCache* cache = nullptr;
    Tensor cache_slots;  // where each token's key and value go
    Tensor state_rows;   // and each document's state
    bool decoding = false;
    // Where the context is split: the way to all keys, this rank's tokens among them, and their
    // noise keys before the queries'.
    ops::KeyExchange keys;
    Tensor own_tokens;
    Tensor noise_keys;
    ops::Weight prefix;  // if there is one, its copies' keys come first in each mask
    int64_t prefix_copies = 0;
  };
  std::shared_ptr<const Mixing> mixing;

  /// For work that takes each token by itself, and only some of them.
  [[nodiscard]] Pass for_rows(const std::function<Tensor(const Tensor&)>& pick) const {
    Pass own = *this;
    own.mixing.reset();
    for (Tensor* rows : {&own.noise_keys, &own.repeats, &own.tokens, &own.unread, &own.pictured}) {
      if (rows->defined()) *rows = pick(*rows);
    }
    return own;
  }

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
