// GLM-4: GQA with partial interleaved RoPE, pre- and post-norms, and a fused gate_up_proj.

#include "burnish/models/config/decoder_config.h"

namespace burnish::models {
namespace {

nn::DecoderSpec glm4_spec(const Fields& config) {
  nn::DecoderSpec spec = standard_decoder(
      config, {.qkv_bias = config.get("attention_bias", true),
               .head_dim = 128,
               .num_kv_heads = 2,
               .eps = 1.5625e-7,
               .pad_token_id = 151329,
               .rope = RopeDefaults{
                   .max_positions = 131072, .interleaved = true, .partial_rotary_factor = 0.5}});
  for_each_layer(spec, [&](nn::LayerSpec& layer, const LayerScope& at) {
    layer.attention_branch.post_norm = at.norm("post_self_attn_layernorm");
    layer.mlp_branch.post_norm = at.norm("post_mlp_layernorm");
    layer.mlp.up_proj.names = {at.name("mlp.gate_up_proj")};
  });
  return spec;
}

}  // namespace

Family glm4() { return {"glm4", "Glm4ForCausalLM", "GLM-4-0414, GLM-Z1", glm4_spec}; }

}  // namespace burnish::models
