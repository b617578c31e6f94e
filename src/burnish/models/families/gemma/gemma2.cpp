// Gemma 2: GQA that alternates sliding-window and global layers, pre- and post-norms, and soft caps
// on attention scores and logits.

#include <cmath>

#include "burnish/models/families/shared.h"

namespace burnish::models {
namespace {

nn::DecoderSpec gemma2_spec(const Fields& config) {
  nn::DecoderSpec spec = gemma2_decoder(config, {.rope = {8192}}, all_but_every(2), 30);
  for (nn::LayerSpec& layer : spec.layers)
    layer.attention.softcap = read_softcap(config, "attn_logit_softcapping", 50);
  return spec;
}

}  // namespace

nn::DecoderSpec gemma2_decoder(const Fields& config, DecoderDefaults defaults,
                               const LayerPredicate& is_sliding, double logit_cap) {
  defaults.qkv_bias = defaults.out_bias = config.get("attention_bias", false);
  defaults.norm = nn::NormSpec::kRmsZeroCentered;
  defaults.activation_key = "hidden_activation";
  defaults.head_dim = 256;
  defaults.num_kv_heads = 4;
  defaults.activation = ops::Activation::kGeluTanh;
  defaults.tie_word_embeddings = true;
  defaults.pad_token_id = 0;
  defaults.windows =
      windows_from_layer_types(config, read_sliding_window(config, 4096), is_sliding);
  nn::DecoderSpec spec = standard_decoder(config, defaults);
  spec.embedding_scale = std::sqrt(spec.hidden_size);
  spec.final_logit_softcapping = read_softcap(config, "final_logit_softcapping", logit_cap);
  for_each_layer(spec, [&](nn::LayerSpec& layer, const LayerScope& at) {
    layer.attention.scale = 1 / std::sqrt(config.positive("query_pre_attn_scalar", 256));
    layer.attention_branch.post_norm = at.norm("post_attention_layernorm");
    layer.mlp_branch = {at.norm("pre_feedforward_layernorm"),
                        at.norm("post_feedforward_layernorm")};
  });
  return spec;
}

Family gemma2() { return {"gemma2", "Gemma2ForCausalLM", "Gemma 2", gemma2_spec}; }

}  // namespace burnish::models
