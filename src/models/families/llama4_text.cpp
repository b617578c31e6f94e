#include <algorithm>

#include "burnish/models/mixture.h"

namespace burnish::models {
namespace {

nn::DecoderSpec describe_llama4_text(const Fields& config) {
  const bool bias = config.get("attention_bias", false);
  nn::DecoderSpec spec = standard_decoder(config, {.qkv_bias = bias,
                                                   .out_bias = bias,
                                                   .head_dim = 128,
                                                   .kv_heads = 8,
                                                   .eps = 1e-5,
                                                   .rope = {131072, 5e5, true}});
  const std::vector<bool> rotates = layers_that_rotate(config);
  const bool has_chunks =
      config.has("attention_chunk_size") || !config.mentions("attention_chunk_size");
  const std::vector<bool> chunked = layers_of_type(
      config, "chunked_attention", [&](int64_t index) { return has_chunks && rotates[index]; });
  const auto sparse = config.find<std::vector<int64_t>>("moe_layers");
  const LayerRule skipped = all_but_each(config.size("interleave_moe_layer_step", 1));
  // These norms come after the rotation, and so undo its amplitude.
  const bool has_norms = config.get("use_qk_norm", true);
  const double amplitude = has_norms ? std::exchange(spec.rotaries[0].amplitude, 1) : 1;
  const nn::NormSpec norm{.eps = spec.final_norm.eps / (amplitude * amplitude)};

  for_each_layer(spec, [&](nn::LayerSpec& layer, const Place& at) {
    nn::AttentionSpec& attention = layer.attention;
    if (chunked[at.index]) attention.reach = {config.size("attention_chunk_size", 8192), true};
    if (rotates[at.index] && has_norms) attention.norms = {norm, norm};
    if (!rotates[at.index]) attention.rotary.reset();
    if (!rotates[at.index] && config.get("attn_temperature_tuning", true))
      attention.growth = {config.size("floor_scale", 8192), config.non_negative("attn_scale", 0.1)};

    layer.mlp =
        at.mlp("feed_forward", config.size("intermediate_size_mlp", 16384), layer.mlp.activation);
    if (sparse ? std::ranges::count(*sparse, at.index) == 0 : skipped(at.index)) return;
    nn::ExpertsSpec& experts = give_experts(layer, at, config,
                                            {{{"num_local_experts"}, 16},
                                             {{"num_experts_per_tok"}, 1},
                                             {{"intermediate_size"}},
                                             "feed_forward",
                                             "feed_forward",
                                             "router"});
    experts.stacked = experts.adapters_transposed = experts.weighs_input = true;
    experts.router.score = nn::RouterSpec::kSigmoid;
    layer.mlp = at.mlp("feed_forward.shared_expert", experts.width);
  });
  return spec;
}

}  // namespace

Family llama4_text() {
  return {.model_type = "llama4_text",
          .architecture = "Llama4ForCausalLM",
          .summary = "Llama 4, text only",
          .describe = describe_llama4_text,
          .also_reads = {"llama4"},
          .left_out = {"vision_model.", "multi_modal_projector."},
          .wrapped_as = std::pair("language_model.", "")};
}

}  // namespace burnish::models
