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
  return pass;
}

Pass::Mixing Decoder::prepare_prefixed(const data::Batch& batch, ForwardOptions options) const {
  options.decoding = false;  // That kernel takes a row's keys to lie together.
  data::Batch seen = after_prefix(batch, prefix_length());
  Pass::Mixing mixing = prepare_mixing(seen, options);
  mixing.prefix = *prefix_;
  mixing.prefix_copies =
      (std::ssize(seen.key_positions) - std::ssize(batch.key_positions)) / prefix_length();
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
  Pass::Mixing mixing{
      .cache = options.cache, .decoding = options.decoding, .keys = split.key_exchange()};
  for (const Rotary& rotary : spec_.rotaries) {
    const auto angles = rotary.angles(split.own(batch.positions), split.own(batch.lengths));
    mixing.angles.push_back(ops::to_tensor(angles, device()).view({tokens, -1}));
  }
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
    const data::Intervals visible =
        split.own_queries(window > 0 ? batch.within_window(window, chunked) : batch.visible);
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
