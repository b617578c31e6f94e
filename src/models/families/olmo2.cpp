#include "burnish/models/families/shared.h"

namespace burnish::models {
namespace {

nn::DecoderSpec describe_olmo2(const Fields& config) {
  return olmo2_decoder(config, {.rope = {2048}});
}

}  // namespace

nn::DecoderSpec olmo2_decoder(const Fields& config, Standard choices) {
  choices.qkv_bias = choices.out_bias = config.get("attention_bias", false);
  choices.head_norms = true;
  choices.eps = 1e-5;
  choices.padding = 1;
  nn::DecoderSpec spec = standard_decoder(config, choices);
  for_each_layer(spec, [&](nn::LayerSpec& layer, const Place& at) {
    layer.attention.norms->scope = nn::QueryKeyNorms::kAllHeads;
    layer.attention_branch = {.after = at.norm("post_attention_layernorm")};
    layer.mlp_branch = {.after = at.norm("post_feedforward_layernorm")};
  });
  return spec;
}

Family olmo2() { return {"olmo2", "Olmo2ForCausalLM", "OLMo 2", describe_olmo2}; }

}  // namespace burnish::models
