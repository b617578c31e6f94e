// gpt-oss: GQA with attention sinks and YaRN, alternating sliding-window and global layers, and MoE
// with clamped SwiGLU.

#include "burnish/models/config/moe_config.h"

namespace burnish::models {
namespace {

nn::DecoderSpec gpt_oss_spec(const Fields& config) {
  constexpr const char* kYarn =
      R"({"rope_type": "yarn", "factor": 32.0, "truncate": false, "original_max_position_embeddings": 4096})";
  const bool bias = config.get("attention_bias", true);
  nn::DecoderSpec spec = standard_decoder(
      config, {.qkv_bias = bias,
               .out_bias = bias,
               .head_dim = 64,
               .num_kv_heads = 8,
               .eps = 1e-5,
               .rope = {.max_positions = 131072, .theta = 1.5e5, .default_parameters = kYarn},
               .windows = windows_from_layer_types(config, read_sliding_window(config, 128),
                                                   all_but_every(2))});
  spec.router_aux_loss_coef = read_aux_loss_coef(config);
  for_each_layer(spec, [&](nn::LayerSpec& layer, const LayerScope& at) {
    layer.attention.sinks = at.name("self_attn.sinks");
    nn::MoeSpec& experts = add_moe(layer, at, config,
                                   {.num_experts = {{"num_local_experts", "num_experts"}, 128},
                                    .top_k = {{"num_experts_per_tok"}, 4},
                                    .intermediate_size = {{"intermediate_size"}},
                                    .router = "router"});
    experts.stacked = experts.interleaved = experts.bias = true;
    experts.router.linear.bias = experts.router.norm_topk_prob = true;
    experts.gate = {config.positive("swiglu_alpha", 1.702), config.positive("swiglu_limit", 7), 1};
  });
  return spec;
}

}  // namespace

Family gpt_oss() { return {"gpt_oss", "GptOssForCausalLM", "gpt-oss", gpt_oss_spec}; }

}  // namespace burnish::models
