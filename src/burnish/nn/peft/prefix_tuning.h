#pragma once

#include "burnish/data/batch.h"
#include "burnish/nn/forward_context.h"

/// Prefix tuning (Li and Liang, 2021): each layer has learnt keys and values that come before every
/// document. A document gets a copy of its own, so windows treat them like any other keys.
namespace burnish::nn {

constexpr const char* kPrefixName = "prompt_embeddings";

/// The batch as attention sees it: tokens lie `length` positions later, and the copies' keys come
/// first. With dropout, `noise_keys` are those of all keys.
data::Batch with_prefix(data::Batch batch, int64_t length);

/// Puts a layer's part of the pass's prefix before its keys and values, which are `width` wide.
ops::KvAllGather prefix_exchange(const ForwardContext::MixerContext& mixing, int64_t layer,
                                 int64_t width);

}  // namespace burnish::nn
