#include "burnish/models/standard.h"

namespace burnish::models {
namespace {

nn::DecoderSpec describe_phi3(const Fields& config) {
  nn::DecoderSpec spec =
      standard_decoder(config, {.eps = 1e-5,
                                .padding = 32000,
                                .rope = RopeStyle{.positions = 4096,
                                                  .share = 1,
                                                  .original_positions = 4096,
                                                  .yarn_means_longrope = true},
                                .windows = same_windows(config, read_window(config, 0))});
  for_each_layer(spec, [&](nn::LayerSpec& layer, const Place& at) {
    layer.attention.qkv.names = {at.name("self_attn.qkv_proj")};
    layer.mlp.in.names = {at.name("mlp.gate_up_proj")};
    layer.residual_dropout = config.probability("resid_pdrop", 0);
  });
  return spec;
}

}  // namespace

Family phi3() {
  return {.model_type = "phi3",
          .architecture = "Phi3ForCausalLM",
          .summary = "Phi-3, Phi-3.5, Phi-4",
          .describe = describe_phi3,
          .lora_targets = {"qkv_proj"}};
}

}  // namespace burnish::models
