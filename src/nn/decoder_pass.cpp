// What the decoder works out once for all layers of a pass.

#include <algorithm>
#include <numeric>

#include "burnish/nn/decoder.h"
#include "burnish/nn/prefix.h"
#include "burnish/nn/token_split.h"
#include "burnish/ops/device.h"

namespace burnish::nn {

Pass Decoder::prepare(const data::Batch& batch, const ForwardOptions& options) const {
  const TokenSplit split(batch.size(), *mesh_);
  Pass pass{.type = type(),
            .fp8 = options.fp8,
            .rounding = fake_quant_,
            .tile_tokens = tile_tokens(),
            .tensor = mesh_->tensor,
            .experts = mesh_->experts,
            .load = options.load,
            .mixing = std::make_shared<const Pass::Mixing>(prefix_ != nullptr
                                                               ? prepare_prefixed(batch, options)
                                                               : prepare_mixing(batch, options))};
  if (!batch.noise_keys.empty())
    pass.noise_keys = ops::to_tensor(split.own(batch.noise_keys), device());
  if (pass.load != nullptr) pass.repeats = ops::to_tensor(split.own(batch.repeats), device());
  const auto has_table = [](const LayerSpec& layer) {
    return layer.experts && !layer.experts->router.table.empty();
  };
  if (std::ranges::any_of(spec_.layers, has_table))
    pass.tokens = ops::to_tensor(split.own(batch.tokens), device());
  pass.pictured = pictured_in(batch);
  return pass;
}

Tensor Decoder::pictured_in(const data::Batch& batch) const {
  const auto has_own = [](const LayerSpec& layer) { return layer.picture_experts.has_value(); };
  if (std::ranges::none_of(spec_.layers, has_own)) return {};
  std::vector<uint8_t> flags;
  for (const int64_t token : TokenSplit(batch.size(), *mesh_).own(batch.tokens)) {
    flags.push_back(std::ranges::count(spec_.vision->placeholders, token) +
                    std::ranges::count(spec_.vision->brackets, token));
  }
  // Other ranks may have tokens for this one's experts.
  if (mesh_->experts.alone() && std::ranges::max(flags) == 0) return {};
  return ops::to_tensor(flags, device()).ne(0);
}

Tensors Decoder::angles_for(const data::Batch& batch) const {
  const TokenSplit split(batch.size(), *mesh_);
  const std::vector<int64_t> lengths = split.own(batch.lengths);
  std::vector<int64_t> positions = batch.positions;
  for (size_t token = 0; token < batch.lags.size(); ++token) positions[token] -= batch.lags[token];
  Tensors all;
  for (const Rotary& rotary : spec_.rotaries) {
    const std::vector<float> angles =
        rotary.axes.empty() || batch.pictures.empty()
            ? rotary.angles(split.own(positions), lengths)
            : rotary.angles_at(split.own(Places::of(*spec_.vision, batch).points), lengths);
    all.push_back(ops::to_tensor(angles, device()).view({std::ssize(lengths), -1}));
  }
  return all;
}

Pass::Mixing Decoder::prepare_prefixed(const data::Batch& batch, ForwardOptions options) const {
  options.decoding = false;  // That kernel takes a row's keys to lie together.
  data::Batch seen = after_prefix(batch, spec_.prefix_length);
  Pass::Mixing mixing = prepare_mixing(seen, options);
  mixing.prefix = *prefix_;
  mixing.prefix_copies =
      (std::ssize(seen.key_positions) - std::ssize(batch.key_positions)) / spec_.prefix_length;
  std::ranges::copy(batch.noise_keys, std::back_inserter(seen.noise_keys));
  if (!seen.noise_keys.empty()) mixing.noise_keys = ops::to_tensor(seen.noise_keys, device());
  return mixing;
}

Pass::Mixing Decoder::prepare_mixing(const data::Batch& batch,
                                     const ForwardOptions& options) const {
  const TokenSplit split(batch.size(), *mesh_);
  const int64_t tokens = split.before(batch.size());
  const auto upload = [&](std::span<const int64_t> values) {
    return ops::to_tensor(std::vector(values.begin(), values.end()), device());
  };
  Pass::Mixing mixing{.angles = angles_for(batch),
                      .cache = options.cache,
                      .decoding = options.decoding,
                      .keys = split.key_exchange()};
  bool recurs = false;
  for (const LayerSpec& layer : spec_.layers) {
    const AttentionSpec& attention = layer.attention;
    if (attention.growth && !mixing.positions.defined())
      mixing.positions = upload(split.own(batch.positions));
    recurs = recurs || attention.is_recurrent();
    if (attention.is_sparse() && mixing.lineage.longest() == 0)
      mixing.lineage = Lineage(spec_, batch, options.cache_slots, split, device());
    if (attention.is_recurrent() || attention.compressed || mixing.masks.contains(attention.reach))
      continue;
    const auto [window, chunked] = attention.reach;
    data::Intervals visible = window > 0 ? batch.within_window(window, chunked) : batch.visible;
    if (vision_ && spec_.vision->seen_whole)
      show_whole(*spec_.vision, batch, options.cache_slots, visible);
    visible = split.own_queries(std::move(visible));
    mixing.masks[attention.reach] = ops::ColumnMask::on(
        device(), visible.first, visible.end,
        {tokens, chunked ? 0 : window, options.cache != nullptr, options.decoding});
  }
  if (recurs) mixing.documents = ops::Documents::of(batch.positions, device());
  if (options.cache != nullptr) mixing.cache_slots = upload(options.cache_slots);
  if (options.cache != nullptr && recurs) mixing.state_rows = upload(options.state_rows);
  if (!mixing.keys.gather) return mixing;
  std::vector<int64_t> all(batch.size());
  std::iota(all.begin(), all.end(), 0);
  if (recurs) mixing.own_tokens = upload(split.own(all));
  std::vector<int32_t> keys = batch.noise_keys;
  std::ranges::copy(split.own(batch.noise_keys), std::back_inserter(keys));
  if (!keys.empty()) mixing.noise_keys = ops::to_tensor(keys, device());
  return mixing;
}

}  // namespace burnish::nn
