// Llama 4, text only: GQA with chunked attention and QK norm in RoPE layers, temperature scaling in
// NoPE layers, and sigmoid-routed MoE with a shared expert.

#include <algorithm>

#include "burnish/models/config/moe_config.h"

namespace burnish::models {
namespace {

nn::DecoderSpec llama4_text_spec(const Fields& config) {
  const bool bias = config.get("attention_bias", false);
  nn::DecoderSpec spec = standard_decoder(config, {.qkv_bias = bias,
                                                   .out_bias = bias,
                                                   .head_dim = 128,
                                                   .num_kv_heads = 8,
                                                   .eps = 1e-5,
                                                   .rope = {131072, 5e5, true}});
  const std::vector<bool> uses_rope = rope_layers(config);
  const bool has_chunks =
      config.has("attention_chunk_size") || !config.contains("attention_chunk_size");
  const std::vector<bool> chunked = layers_of_type(
      config, "chunked_attention", [&](int64_t index) { return has_chunks && uses_rope[index]; });
  const auto moe_layers = config.find<std::vector<int64_t>>("moe_layers");
  const LayerPredicate skipped = all_but_every(config.size("interleave_moe_layer_step", 1));
  // QK norm follows RoPE here, so it cancels RoPE's attention factor, except against epsilon.
  const bool use_qk_norm = config.get("use_qk_norm", true);
  const double attention_factor =
      use_qk_norm ? std::exchange(spec.rotaries[0].attention_factor, 1) : 1;
  const nn::NormSpec norm{.eps = spec.final_norm.eps / (attention_factor * attention_factor)};

  for_each_layer(spec, [&](nn::LayerSpec& layer, const LayerScope& at) {
    nn::AttentionSpec& attention = layer.attention;
    if (chunked[at.index]) attention.window = {config.size("attention_chunk_size", 8192), true};
    if (uses_rope[at.index] && use_qk_norm) attention.qk_norm = {norm, norm};
    if (!uses_rope[at.index]) attention.rotary.reset();
    if (!uses_rope[at.index] && config.get("attn_temperature_tuning", true))
      attention.temperature = {config.size("floor_scale", 8192),
                               config.non_negative("attn_scale", 0.1)};

    layer.mlp =
        at.mlp("feed_forward", config.size("intermediate_size_mlp", 16384), layer.mlp.activation);
    if (moe_layers ? std::ranges::count(*moe_layers, at.index) == 0 : skipped(at.index)) return;
    nn::MoeSpec& experts = add_moe(layer, at, config,
                                   {{{"num_local_experts"}, 16},
                                    {{"num_experts_per_tok"}, 1},
                                    {{"intermediate_size"}},
                                    "feed_forward",
                                    "feed_forward",
                                    "router"});
    experts.stacked = experts.adapters_transposed = experts.scales_input = true;
    experts.router.scoring_func = nn::RouterSpec::kSigmoid;
    layer.mlp = at.mlp("feed_forward.shared_expert", experts.intermediate_size);
  });
  return spec;
}

}  // namespace

Family llama4_text() {
  return {.model_type = "llama4_text",
          .architecture = "Llama4ForCausalLM",
          .summary = "Llama 4, text only",
          .make_spec = llama4_text_spec,
          .aliases = {"llama4"},
          .preserved_prefixes = {"vision_model.", "multi_modal_projector."},
          .wrapper_prefix = std::pair("language_model.", "")};
}

}  // namespace burnish::models
