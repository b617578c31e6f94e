#include "burnish/models/families/shared.h"

namespace burnish::models {
namespace {

nn::DecoderSpec describe_olmo2(const Fields& config) {
  return olmo2_decoder(config, {.rope = {2048}});
}

}  // namespace

nn::DecoderSpec olmo2_decoder(const Fields& config, DecoderDefaults choices) {
  choices.qkv_bias = choices.out_bias = config.get("attention_bias", false);
  choices.qk_norm = true;
  choices.eps = 1e-5;
  choices.pad_token_id = 1;
  nn::DecoderSpec spec = standard_decoder(config, choices);
  for_each_layer(spec, [&](nn::LayerSpec& layer, const LayerScope& at) {
    layer.attention.qk_norm->scope = nn::QkNormSpec::kAcrossHeads;
    layer.attention_branch = {.post_norm = at.norm("post_attention_layernorm")};
    layer.mlp_branch = {.post_norm = at.norm("post_feedforward_layernorm")};
  });
  return spec;
}

Family olmo2() { return {"olmo2", "Olmo2ForCausalLM", "OLMo 2", describe_olmo2}; }

}  // namespace burnish::models
