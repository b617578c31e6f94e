#include "burnish/nn/mixer.h"

#include "burnish/core/hash.h"
#include "burnish/ops/autograd.h"

namespace burnish::nn {

uint32_t site_of(int64_t layer, std::string_view place) {
  return Hash().add(layer).add(place).value32();
}

Tensor all_tokens(const Tensor& own, const Pass& pass) {
  const ops::KeyExchange& exchange = pass.mixing->keys;
  if (!exchange.gather) return own;
  return ops::record({own}, {exchange.gather(own)}, false, [exchange](const Tensors& grads) {
    return Tensors{exchange.sum_and_scatter(grads[0])};
  })[0];
}

Tensor by_slot(const Tensor& own, const Pass& pass, int64_t layer, int64_t column) {
  const Pass::Mixing& mixing = *pass.mixing;
  if (mixing.cache == nullptr) return all_tokens(own, pass);
  return mixing.cache->layers.at(layer)
      .narrow(1, column, own.size(1))
      .index_copy_(0, mixing.cache_slots, own);
}

std::unique_ptr<Mixer> Mixer::make(Parameters& parameters, const AttentionSpec& spec, int64_t width,
                                   int64_t layer) {
  if (spec.is_recurrent()) return make_recurrence(parameters, spec, width, layer);
  if (spec.compressed) return make_compressed_attention(parameters, spec, width, layer);
  return (spec.latent ? make_latent_attention : make_attention)(parameters, spec, width, layer);
}

Mixer::Mixer(const Parameters& parameters, AttentionSpec spec, int64_t layer)
    : spec_(std::move(spec)), layer_(layer) {
  for (int64_t* heads : {&spec_.heads, &spec_.kv_heads}) *heads /= parameters.mesh().tensor.size();
}

ops::AttentionOptions Mixer::options_for(const Pass& pass, int64_t queries) const {
  ops::Dropout dropout =
      pass.dropout(spec_.dropout, site_of(layer_, "attention") + pass.tensor.rank() * spec_.heads);
  if (pass.mixing->noise_keys.defined()) {
    dropout.token_keys = pass.mixing->noise_keys;
    dropout.first = dropout.token_keys.numel() - queries;
  }
  return {
      spec_.heads, spec_.kv_heads,  spec_.head_dim, spec_.scale, pass.mixing->masks.at(spec_.reach),
      dropout,     spec_.value_dim, spec_.softcap};
}

Tensor Mixer::store(const Tensor& rows, const Pass& pass) const {
  const Pass::Mixing& mixing = *pass.mixing;
  const int64_t learnt =
      mixing.prefix_copies > 0 ? mixing.prefix_copies * mixing.prefix.value.size(0) : 0;
  return by_slot(rows, pass, layer_, 0)
      .narrow(0, 0, mixing.masks.at(spec_.reach).first.numel() - learnt);
}

}  // namespace burnish::nn
