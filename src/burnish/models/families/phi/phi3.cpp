// Phi-3: fused qkv_proj and gate_up_proj, optional partial RoPE and sliding window, and LongRoPE.

#include "burnish/models/config/decoder_config.h"

namespace burnish::models {
namespace {

nn::DecoderSpec phi3_spec(const Fields& config) {
  nn::DecoderSpec spec = standard_decoder(
      config, {.eps = 1e-5,
               .pad_token_id = 32000,
               .rope = RopeDefaults{.max_positions = 4096,
                                    .partial_rotary_factor = 1,
                                    .original_max_positions = 4096,
                                    .yarn_means_longrope = true},
               .windows = uniform_windows(config, read_sliding_window(config, 0))});
  for_each_layer(spec, [&](nn::LayerSpec& layer, const LayerScope& at) {
    layer.attention.qkv_proj.names = {at.name("self_attn.qkv_proj")};
    layer.mlp.up_proj.names = {at.name("mlp.gate_up_proj")};
    layer.residual_dropout = config.probability("resid_pdrop", 0);
  });
  return spec;
}

}  // namespace

Family phi3() {
  return {.model_type = "phi3",
          .architecture = "Phi3ForCausalLM",
          .summary = "Phi-3, Phi-3.5, Phi-4",
          .make_spec = phi3_spec,
          .lora_targets = {"qkv_proj"}};
}

}  // namespace burnish::models
