// Qwen3-Next: three Gated DeltaNet (linear attention) layers for each gated GQA layer,
// zero-centered RMSNorm, and MoE with a shared expert.

#include <cmath>

#include "burnish/models/families/shared.h"

namespace burnish::models {
namespace {

nn::AttentionSpec gated_delta_net(const Fields& config, const LayerScope& at, bool by_key_head) {
  const auto name = [&](const std::string& module) { return at.name("linear_attn." + module); };
  const auto size = [&](const char* key, int64_t fallback) {
    return bounded_size(config, key, fallback, 4096);
  };
  const int64_t key_dim = size("linear_key_head_dim", 128);
  nn::AttentionSpec spec{
      .num_heads = size("linear_num_value_heads", 32),
      .num_kv_heads = size("linear_num_key_heads", 16),
      .head_dim = key_dim,
      .v_head_dim = size("linear_value_head_dim", 128),
      .scale = 1 / std::sqrt(key_dim),
      .qkv_proj = nn::LinearSpec{{name("in_proj_qkvz"), name("in_proj_ba")}},
      .o_proj = nn::LinearSpec{{name("out_proj")}},
      .gated_delta_net = nn::GatedDeltaNetSpec{by_key_head, size("linear_conv_kernel_dim", 4),
                                               name("conv1d"), name("A_log"), name("dt_bias"),
                                               nn::NormSpec{name("norm"), at.model_norm.eps}}};
  if (spec.num_heads % spec.num_kv_heads != 0)
    config.fail("linear_num_key_heads", "must divide linear_num_value_heads");
  const std::string qkv = name("in_proj_qkv");
  if (!by_key_head)
    spec.qkv_proj.names = {qkv, qkv, qkv, name("in_proj_z"), name("in_proj_b"), name("in_proj_a")};
  return spec;
}

nn::DecoderSpec qwen3_next_spec(const Fields& config) {
  nn::DecoderSpec spec = qwen3_next_decoder(config, 2, true);
  add_qwen2_moe(
      spec, config,
      {{{"num_experts"}, 512}, {{"num_experts_per_tok"}, 10}, {{"moe_intermediate_size"}, 512}},
      config.get("norm_topk_prob", true), 512);
  return spec;
}

}  // namespace

nn::DecoderSpec qwen3_next_decoder(const Fields& config, int64_t num_kv_heads, bool by_key_head) {
  static_cast<void>(config.choice("hidden_act", {"silu", "swish"}));
  if (!config.get("attn_output_gate", true))
    config.fail("attn_output_gate", "is not supported. Use a model that has the gate");
  const bool bias = config.get("attention_bias", false);
  nn::DecoderSpec spec =
      standard_decoder(config, {.qkv_bias = bias,
                                .out_bias = bias,
                                .qk_norm = true,
                                .norm = nn::NormSpec::kRmsZeroCentered,
                                .head_dim = 256,
                                .num_kv_heads = num_kv_heads,
                                .intermediate_size = by_key_head ? 5632 : 12288,
                                .rope = {.max_positions = 32768, .partial_rotary_factor = 0.25}});
  const std::vector<bool> linear = layers_of_type(
      config, "linear_attention", all_but_every(config.size("full_attention_interval", 4)));
  for_each_layer(spec, [&](nn::LayerSpec& layer, const LayerScope& at) {
    layer.attention.output_gate = true;
    if (linear[at.index]) layer.attention = gated_delta_net(config, at, by_key_head);
  });
  return spec;
}

Family qwen3_next() {
  return {.model_type = "qwen3_next",
          .architecture = "Qwen3NextForCausalLM",
          .summary = "Qwen3-Next",
          .make_spec = qwen3_next_spec,
          .preserved_prefixes = {"mtp."},
          .lora_targets_experts = true};
}

}  // namespace burnish::models
