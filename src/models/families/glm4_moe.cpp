#include "burnish/models/mixture.h"

namespace burnish::models {
namespace {

nn::DecoderSpec describe_glm4_moe(const Fields& config) {
  nn::DecoderSpec spec =
      standard_decoder(config, {.qkv_bias = config.get("attention_bias", false),
                                .head_norms = config.get("use_qk_norm", false),
                                .kv_heads = 8,
                                .eps = 1e-5,
                                .rope = RopeStyle{.positions = 131072, .share = 0.5}});
  give_grouped_experts(spec, config,
                       {.keys = {{{"n_routed_experts", "num_local_experts"}, 128},
                                 {{"num_experts_per_tok"}, 8},
                                 {{"moe_intermediate_size"}, 1408}},
                        .dense_layers = 1});
  return spec;
}

}  // namespace

Family glm4_moe() {
  return {.model_type = "glm4_moe",
          .architecture = "Glm4MoeForCausalLM",
          .summary = "GLM-4.5 to 4.7",
          .describe = describe_glm4_moe,
          .has_extra_layers = true,
          .targets_reach_experts = true};
}

}  // namespace burnish::models
