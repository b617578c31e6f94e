// GLM-4.5: GQA with partial RoPE and optional QK norm, DeepSeek-V3's MoE, and MTP.

#include "burnish/models/config/moe_config.h"

namespace burnish::models {
namespace {

nn::DecoderSpec glm4_moe_spec(const Fields& config) {
  nn::DecoderSpec spec = standard_decoder(
      config, {.qkv_bias = config.get("attention_bias", false),
               .qk_norm = config.get("use_qk_norm", false),
               .num_kv_heads = 8,
               .eps = 1e-5,
               .rope = RopeDefaults{.max_positions = 131072, .partial_rotary_factor = 0.5}});
  add_grouped_moe(spec, config,
                  {.keys = {{{"n_routed_experts", "num_local_experts"}, 128},
                            {{"num_experts_per_tok"}, 8},
                            {{"moe_intermediate_size"}, 1408}},
                   .first_k_dense = 1});
  return spec;
}

}  // namespace

Family glm4_moe() {
  return {.model_type = "glm4_moe",
          .architecture = "Glm4MoeForCausalLM",
          .summary = "GLM-4.5 to 4.7",
          .make_spec = glm4_moe_spec,
          .has_mtp_layers = true,
          .lora_targets_experts = true};
}

}  // namespace burnish::models
