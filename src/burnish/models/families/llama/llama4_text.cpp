#include <algorithm>

#include "burnish/models/config/moe_config.h"

namespace burnish::models {
namespace {

nn::DecoderSpec describe_llama4_text(const Fields& config) {
  const bool bias = config.get("attention_bias", false);
  nn::DecoderSpec spec = standard_decoder(config, {.qkv_bias = bias,
                                                   .out_bias = bias,
                                                   .head_dim = 128,
                                                   .num_kv_heads = 8,
                                                   .eps = 1e-5,
                                                   .rope = {131072, 5e5, true}});
  const std::vector<bool> rotates = rope_layers(config);
  const bool has_chunks =
      config.has("attention_chunk_size") || !config.contains("attention_chunk_size");
  const std::vector<bool> chunked = layers_of_type(
      config, "chunked_attention", [&](int64_t index) { return has_chunks && rotates[index]; });
  const auto sparse = config.find<std::vector<int64_t>>("moe_layers");
  const LayerPredicate skipped = all_but_every(config.size("interleave_moe_layer_step", 1));
  // These norms come after the rotation, and so undo its amplitude.
  const bool has_norms = config.get("use_qk_norm", true);
  const double amplitude = has_norms ? std::exchange(spec.rotaries[0].attention_factor, 1) : 1;
  const nn::NormSpec norm{.eps = spec.final_norm.eps / (amplitude * amplitude)};

  for_each_layer(spec, [&](nn::LayerSpec& layer, const LayerScope& at) {
    nn::AttentionSpec& attention = layer.attention;
    if (chunked[at.index]) attention.window = {config.size("attention_chunk_size", 8192), true};
    if (rotates[at.index] && has_norms) attention.qk_norm = {norm, norm};
    if (!rotates[at.index]) attention.rotary.reset();
    if (!rotates[at.index] && config.get("attn_temperature_tuning", true))
      attention.temperature = {config.size("floor_scale", 8192),
                               config.non_negative("attn_scale", 0.1)};

    layer.mlp =
        at.mlp("feed_forward", config.size("intermediate_size_mlp", 16384), layer.mlp.activation);
    if (sparse ? std::ranges::count(*sparse, at.index) == 0 : skipped(at.index)) return;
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
          .make_spec = describe_llama4_text,
          .aliases = {"llama4"},
          .preserved_prefixes = {"vision_model.", "multi_modal_projector."},
          .wrapper_prefix = std::pair("language_model.", "")};
}

}  // namespace burnish::models
