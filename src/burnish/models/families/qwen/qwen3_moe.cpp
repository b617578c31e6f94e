// Qwen3 MoE: Qwen3 with softmax-routed experts and no shared expert.

#include "burnish/models/families/shared.h"

namespace burnish::models {
namespace {

nn::DecoderSpec qwen3_moe_spec(const Fields& config) {
  const bool bias = config.get("attention_bias", false);
  nn::DecoderSpec spec =
      standard_decoder(config, {.qkv_bias = bias,
                                .out_bias = bias,
                                .qk_norm = true,
                                .num_kv_heads = 4,
                                .intermediate_size = 6144,
                                .rope = {32768},
                                .windows = uniform_windows(config, qwen_sliding_window(config))});
  add_qwen2_moe(spec, config,
                {{{"num_experts", "num_local_experts"}, 128},
                 {{"num_experts_per_tok"}, 8},
                 {{"moe_intermediate_size"}, 768}},
                config.get("norm_topk_prob", false), {});
  return spec;
}

}  // namespace

Family qwen3_moe() {
  return {.model_type = "qwen3_moe",
          .architecture = "Qwen3MoeForCausalLM",
          .summary = "Qwen3 and Qwen3-Coder, MoE",
          .make_spec = qwen3_moe_spec,
          .lora_targets_experts = true};
}

}  // namespace burnish::models
