#pragma once

#include "burnish/data/batch.h"
#include "burnish/nn/forward_context.h"

/// Prefix tuning (Li and Liang, 2021): each layer has learned keys and values that precede every
/// document. Each document gets its own copy, so a sliding window treats them like any other keys.
namespace burnish::nn {

constexpr const char* kPrefixName = "prompt_embeddings";

/// The batch as attention sees it: positions are shifted by `length`, and the prefix copies' keys
/// come first. With dropout, the result's dropout keys are those of the prefix copies and the
/// tokens.
data::Batch with_prefix(data::Batch batch, int64_t length);

/// Prepends a layer's prefix to its keys and values, which have `kv_features` columns together.
ops::KvAllGather prefix_exchange(const ForwardContext::MixerContext& mixer_ctx, int64_t layer,
                                 int64_t kv_features);

}  // namespace burnish::nn
