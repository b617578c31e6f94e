// What the decoder works out once for all layers of a pass.

#include <algorithm>
#include <numeric>

#include "burnish/nn/decoder.h"
#include "burnish/nn/parallel/context_parallel.h"
#include "burnish/nn/peft/prefix_tuning.h"
#include "burnish/ops/runtime/device.h"

namespace burnish::nn {

ForwardContext Decoder::make_context(const data::Batch& batch,
                                     const ForwardOptions& options) const {
  const ContextSplit split(batch.size(), *mesh_);
  ForwardContext ctx{.dtype = dtype(),
                     .fp8 = options.fp8,
                     .fake_quant = fake_quant_,
                     .mlp_tile_tokens = mlp_tile_tokens(),
                     .tensor_group = mesh_->tensor,
                     .expert_group = mesh_->experts,
                     .expert_load = options.expert_load,
                     .mixer = std::make_shared<const ForwardContext::MixerContext>(
                         prefix_ != nullptr ? make_prefixed_mixer_context(batch, options)
                                            : make_mixer_context(batch, options))};
  if (!batch.dropout_keys.empty())
    ctx.dropout_keys = ops::to_tensor(split.local(batch.dropout_keys), device());
  if (ctx.expert_load != nullptr)
    ctx.repeats = ops::to_tensor(split.local(batch.multiplicity), device());
  const auto has_table = [](const LayerSpec& layer) {
    return layer.experts && !layer.experts->router.hash_table.empty();
  };
  if (std::ranges::any_of(spec_.layers, has_table))
    ctx.input_ids = ops::to_tensor(split.local(batch.tokens), device());
  ctx.image_mask = image_token_mask(batch);
  return ctx;
}

Tensor Decoder::image_token_mask(const data::Batch& batch) const {
  const auto has_own = [](const LayerSpec& layer) { return layer.image_experts.has_value(); };
  if (std::ranges::none_of(spec_.layers, has_own)) return {};
  std::vector<uint8_t> flags;
  for (const int64_t token : ContextSplit(batch.size(), *mesh_).local(batch.tokens)) {
    flags.push_back(std::ranges::count(spec_.vision->image_token_ids, token) +
                    std::ranges::count(spec_.vision->boundary_token_ids, token));
  }
  // Other ranks may have tokens for this one's experts.
  if (mesh_->experts.is_single_rank() && std::ranges::max(flags) == 0) return {};
  return ops::to_tensor(flags, device()).ne(0);
}

Tensors Decoder::rope_cos_sin(const data::Batch& batch) const {
  const ContextSplit split(batch.size(), *mesh_);
  const std::vector<int64_t> lengths = split.local(batch.lengths);
  std::vector<int64_t> positions = batch.positions;
  for (size_t token = 0; token < batch.rope_shifts.size(); ++token)
    positions[token] -= batch.rope_shifts[token];
  Tensors all;
  for (const Rotary& rotary : spec_.rotaries) {
    const std::vector<float> angles =
        rotary.mrope_axes.empty() || batch.images.empty()
            ? rotary.cos_sin(split.local(positions), lengths)
            : rotary.cos_sin_at(split.local(MropePositions::of(*spec_.vision, batch).points),
                                lengths);
    all.push_back(ops::to_tensor(angles, device()).view({std::ssize(lengths), -1}));
  }
  return all;
}

ForwardContext::MixerContext Decoder::make_prefixed_mixer_context(const data::Batch& batch,
                                                                  ForwardOptions options) const {
  options.decoding = false;  // That kernel takes a row's keys to lie together.
  data::Batch seen = with_prefix(batch, spec_.prefix_length);
  ForwardContext::MixerContext mixing = make_mixer_context(seen, options);
  mixing.prefix = *prefix_;
  mixing.prefix_copies =
      (std::ssize(seen.key_positions) - std::ssize(batch.key_positions)) / spec_.prefix_length;
  std::ranges::copy(batch.dropout_keys, std::back_inserter(seen.dropout_keys));
  if (!seen.dropout_keys.empty()) mixing.dropout_keys = ops::to_tensor(seen.dropout_keys, device());
  return mixing;
}

ForwardContext::MixerContext Decoder::make_mixer_context(const data::Batch& batch,
                                                         const ForwardOptions& options) const {
  const ContextSplit split(batch.size(), *mesh_);
  const int64_t tokens = split.local_index(batch.size());
  const auto upload = [&](std::span<const int64_t> values) {
    return ops::to_tensor(std::vector(values.begin(), values.end()), device());
  };
  ForwardContext::MixerContext mixing{.cos_sin = rope_cos_sin(batch),
                                      .cache = options.cache,
                                      .decoding = options.decoding,
                                      .kv_exchange = split.key_exchange()};
  bool recurs = false;
  for (const LayerSpec& layer : spec_.layers) {
    const AttentionSpec& attention = layer.attention;
    if (attention.temperature && !mixing.positions.defined())
      mixing.positions = upload(split.local(batch.positions));
    recurs = recurs || attention.is_recurrent();
    if (attention.is_sparse() && mixing.slot_mapping.max_length() == 0)
      mixing.slot_mapping = SlotMapping(spec_, batch, options.cache_slots, split, device());
    if (attention.is_recurrent() || attention.compressed || mixing.masks.contains(attention.window))
      continue;
    const auto [window, chunked] = attention.window;
    data::Intervals visible = window > 0 ? batch.within_window(window, chunked) : batch.visible;
    if (vision_ && spec_.vision->bidirectional_images)
      make_images_bidirectional(*spec_.vision, batch, options.cache_slots, visible);
    visible = split.local_queries(std::move(visible));
    mixing.masks[attention.window] = ops::ColumnMask::create(
        device(), visible.first, visible.end,
        {tokens, chunked ? 0 : window, options.cache != nullptr, options.decoding});
  }
  if (recurs) mixing.documents = ops::Documents::from_positions(batch.positions, device());
  if (options.cache != nullptr) mixing.cache_slots = upload(options.cache_slots);
  if (options.cache != nullptr && recurs) mixing.state_rows = upload(options.state_rows);
  if (!mixing.kv_exchange.all_gather) return mixing;
  std::vector<int64_t> all(batch.size());
  std::iota(all.begin(), all.end(), 0);
  if (recurs) mixing.local_tokens = upload(split.local(all));
  std::vector<int32_t> keys = batch.dropout_keys;
  std::ranges::copy(split.local(batch.dropout_keys), std::back_inserter(keys));
  if (!keys.empty()) mixing.dropout_keys = ops::to_tensor(keys, device());
  return mixing;
}

}  // namespace burnish::nn
