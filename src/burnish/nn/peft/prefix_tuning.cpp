#include "burnish/nn/peft/prefix_tuning.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>

#include "burnish/core/hash.h"
#include "burnish/ops/runtime/gradient.h"

namespace burnish::nn {

data::Batch with_prefix(data::Batch batch, int64_t length) {
  data::Batch front;
  for (size_t key = 0; key < batch.key_positions.size(); ++key) {
    if (batch.key_positions[key] > 0 || batch.visible.first[key] >= batch.visible.end[key])
      continue;
    for (int64_t position = 0; position < length; ++position) {
      front.visible.first.push_back(batch.visible.first[key]);
      front.visible.end.push_back(batch.visible.end[key]);
      front.key_positions.push_back(position);
      if (!batch.dropout_keys.empty())
        front.dropout_keys.push_back(
            static_cast<int32_t>(Hash().add(batch.dropout_keys[key]).add(position).value32()));
    }
  }
  for (auto* counts : {&batch.positions, &batch.lengths, &batch.key_positions}) {
    for (int64_t& count : *counts) count += length;
  }
  const auto put_first = [](auto& all, const auto& first) {
    all.insert(all.begin(), first.begin(), first.end());
  };
  put_first(batch.visible.first, front.visible.first);
  put_first(batch.visible.end, front.visible.end);
  put_first(batch.key_positions, front.key_positions);
  put_first(batch.dropout_keys, front.dropout_keys);
  return batch;
}

ops::KvAllGather prefix_exchange(const ForwardContext::MixerContext& mixer_ctx, int64_t layer,
                                 int64_t kv_features) {
  const ops::Weight all = mixer_ctx.prefix;
  const int64_t copies = mixer_ctx.prefix_copies;
  const int64_t length = all.value.size(0);
  const auto gather = [=](const Tensor& keys) {
    return at::cat(
        {all.value.narrow(1, layer * kv_features, kv_features).repeat({copies, 1}), keys});
  };
  const auto scatter = [=](const Tensor& grad) {
    const Tensor sum = grad.narrow(0, 0, copies * length)
                           .view({copies, length, kv_features})
                           .sum(0, false, at::kFloat);
    ops::add_to_grad(
        all, at::constant_pad_nd(
                 sum, {layer * kv_features, all.value.size(1) - (layer + 1) * kv_features}));
    return grad.slice(0, copies * length);
  };
  return {gather, scatter, all.requires_grad()};
}

}  // namespace burnish::nn
