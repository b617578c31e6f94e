// OLMo 2: post-norm only, and QK norm over all heads at once.

#include "burnish/models/families/shared.h"

namespace burnish::models {
namespace {

nn::DecoderSpec olmo2_spec(const Fields& config) { return olmo2_decoder(config, {.rope = {2048}}); }

}  // namespace

nn::DecoderSpec olmo2_decoder(const Fields& config, DecoderDefaults defaults) {
  defaults.qkv_bias = defaults.out_bias = config.get("attention_bias", false);
  defaults.qk_norm = true;
  defaults.eps = 1e-5;
  defaults.pad_token_id = 1;
  nn::DecoderSpec spec = standard_decoder(config, defaults);
  for_each_layer(spec, [&](nn::LayerSpec& layer, const LayerScope& at) {
    layer.attention.qk_norm->scope = nn::QkNormSpec::kAcrossHeads;
    layer.attention_branch = {.post_norm = at.norm("post_attention_layernorm")};
    layer.mlp_branch = {.post_norm = at.norm("post_feedforward_layernorm")};
  });
  return spec;
}

Family olmo2() { return {"olmo2", "Olmo2ForCausalLM", "OLMo 2", olmo2_spec}; }

}  // namespace burnish::models
