#include "burnish/nn/attention/mixer.h"

#include "burnish/core/hash.h"
#include "burnish/ops/runtime/autograd.h"

namespace burnish::nn {

uint32_t dropout_site(int64_t layer, std::string_view place) {
  return Hash().add(layer).add(place).value32();
}

Tensor all_gather_context(const Tensor& own, const ForwardContext& ctx) {
  const ops::KvAllGather& exchange = ctx.mixer->kv_exchange;
  if (!exchange.all_gather) return own;
  return ops::record({own}, {exchange.all_gather(own)}, false, [exchange](const Tensors& grads) {
    return Tensors{exchange.reduce_scatter(grads[0])};
  })[0];
}

Tensor keys_by_slot(const Tensor& own, const ForwardContext& ctx, int64_t layer, int64_t column) {
  const ForwardContext::MixerContext& mixing = *ctx.mixer;
  if (mixing.cache == nullptr) return all_gather_context(own, ctx);
  return mixing.cache->layers.at(layer)
      .narrow(1, column, own.size(1))
      .index_copy_(0, mixing.cache_slots, own);
}

std::unique_ptr<Mixer> Mixer::make(Parameters& parameters, const AttentionSpec& spec, int64_t width,
                                   int64_t layer) {
  if (spec.is_recurrent()) return make_linear_attention(parameters, spec, width, layer);
  if (spec.compressed) return make_compressed_attention(parameters, spec, width, layer);
  return (spec.mla ? make_mla : make_gqa)(parameters, spec, width, layer);
}

Mixer::Mixer(const Parameters& parameters, AttentionSpec spec, int64_t layer)
    : spec_(std::move(spec)), layer_(layer) {
  for (int64_t* heads : {&spec_.num_heads, &spec_.num_kv_heads})
    *heads /= parameters.mesh().tensor.size();
}

ops::AttentionOptions Mixer::attention_options(const ForwardContext& ctx, int64_t queries) const {
  ops::Dropout dropout = ctx.dropout(
      spec_.dropout, dropout_site(layer_, "attention") + ctx.tensor_group.rank() * spec_.num_heads);
  if (ctx.mixer->dropout_keys.defined()) {
    dropout.token_keys = ctx.mixer->dropout_keys;
    dropout.offset = dropout.token_keys.numel() - queries;
  }
  return {spec_.num_heads,
          spec_.num_kv_heads,
          spec_.head_dim,
          spec_.scale,
          ctx.mixer->masks.at(spec_.window),
          dropout,
          spec_.v_head_dim,
          spec_.softcap};
}

Tensor Mixer::append_to_cache(const Tensor& rows, const ForwardContext& ctx) const {
  const ForwardContext::MixerContext& mixing = *ctx.mixer;
  const int64_t learnt =
      mixing.prefix_copies > 0 ? mixing.prefix_copies * mixing.prefix.value.size(0) : 0;
  return keys_by_slot(rows, ctx, layer_, 0)
      .narrow(0, 0, mixing.masks.at(spec_.window).first.numel() - learnt);
}

}  // namespace burnish::nn
