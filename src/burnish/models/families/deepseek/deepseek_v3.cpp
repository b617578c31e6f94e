// DeepSeek-V3: multi-head latent attention (MLA), fine-grained MoE with shared experts and
// auxiliary-loss-free balancing, and multi-token prediction (MTP).

#include <cmath>

#include "burnish/models/families/shared.h"

namespace burnish::models {
namespace {

/// Under YaRN, mscale squared multiplies the whole attention score, including its NoPE part.
double yarn_softmax_scale(const nn::Rotary& rotary) {
  const Fields rope = Fields::parse(rotary.rope_parameters, "The RoPE settings");
  const double mscale =
      1 + 0.1 * rope.get("mscale_all_dim", 0.0) * std::log(std::max(rope.get("factor", 1.0), 1.0));
  return mscale * mscale;
}

}  // namespace

nn::DecoderSpec deepseek_v3_decoder(const Fields& config, const LayerPredicate& is_dense) {
  const bool bias = config.get("attention_bias", false);
  nn::DecoderSpec spec = standard_decoder(
      config, {.out_bias = bias,
               .head_dim_key = "qk_rope_head_dim",
               .head_dim = 64,
               .rope = RopeDefaults{.max_positions = 4096,
                                    .interleaved = config.get("rope_interleave", true)}});
  const bool has_query_rank = config.has("q_lora_rank") || !config.contains("q_lora_rank");
  for_each_layer(spec, [&](nn::LayerSpec& layer, const LayerScope& at) {
    constexpr double kEps = 1e-6;
    nn::AttentionSpec& attention = layer.attention;
    attention.mla = {
        .q_lora_rank = has_query_rank ? config.size("q_lora_rank", 1536) : 0,
        .kv_lora_rank = config.size("kv_lora_rank", 512),
        .qk_rope_head_dim = attention.head_dim,
        .q_a_proj = nn::LinearSpec{{at.name("self_attn.q_a_proj")}, bias},
        .q_a_layernorm = nn::NormSpec{at.name("self_attn.q_a_layernorm"), kEps},
        .q_b_proj =
            nn::LinearSpec{{at.name(has_query_rank ? "self_attn.q_b_proj" : "self_attn.q_proj")}},
        .kv_a_proj = nn::LinearSpec{{at.name("self_attn.kv_a_proj_with_mqa")}, bias},
        .kv_a_layernorm = nn::NormSpec{at.name("self_attn.kv_a_layernorm"), kEps},
        .kv_b_proj = nn::LinearSpec{{at.name("self_attn.kv_b_proj")}}};
    attention.num_kv_heads = attention.num_heads;
    attention.head_dim += config.size("qk_nope_head_dim", 128);
    attention.v_head_dim = config.size("v_head_dim", 128);
    attention.scale = yarn_softmax_scale(spec.rotaries[0]) / std::sqrt(attention.head_dim);
  });
  add_grouped_moe(spec, config,
                  {.keys = {{{"n_routed_experts", "num_local_experts"}, 256},
                            {{"num_experts_per_tok"}, 8},
                            {{"moe_intermediate_size"}, 2048}},
                   .first_k_dense = 3,
                   .routed_scale = 2.5,
                   .num_groups = 8,
                   .topk_groups = 4,
                   .is_dense = is_dense});
  return spec;
}

Family deepseek_v3() {
  return {.model_type = "deepseek_v3",
          .architecture = "DeepseekV3ForCausalLM",
          .summary = "DeepSeek-V3 and R1, Kimi K2, Moonlight",
          .make_spec = [](const Fields& config) { return deepseek_v3_decoder(config, {}); },
          .lora_targets = {"kv_b_proj", "o_proj"},
          .aliases = {"kimi_k2"},
          .has_mtp_layers = true,
          .lora_targets_experts = true};
}

}  // namespace burnish::models
