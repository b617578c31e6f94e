#include "burnish/models/standard.h"

namespace burnish::models {
namespace {

nn::DecoderSpec describe_glm4(const Fields& config) {
  nn::DecoderSpec spec = standard_decoder(
      config, {.qkv_bias = config.get("attention_bias", true),
               .head_dim = 128,
               .kv_heads = 2,
               .eps = 1.5625e-7,
               .padding = 151329,
               .rope = RopeStyle{.positions = 131072, .interleaved = true, .share = 0.5}});
  for_each_layer(spec, [&](nn::LayerSpec& layer, const Place& at) {
    layer.attention_branch.after = at.norm("post_self_attn_layernorm");
    layer.mlp_branch.after = at.norm("post_mlp_layernorm");
    layer.mlp.in.names = {at.name("mlp.gate_up_proj")};
  });
  return spec;
}

}  // namespace

Family glm4() { return {"glm4", "Glm4ForCausalLM", "GLM-4-0414, GLM-Z1", describe_glm4}; }

}  // namespace burnish::models
