// Command R: GQA with interleaved RoPE, attention and MLP in parallel, LayerNorm without bias, and
// scaled logits.

#include "burnish/models/config/decoder_config.h"

namespace burnish::models {
namespace {

nn::DecoderSpec cohere_spec(const Fields& config) {
  const bool bias = config.get("attention_bias", false);
  nn::DecoderSpec spec = standard_decoder(config, {.qkv_bias = bias,
                                                   .out_bias = bias,
                                                   .qk_norm = config.get("use_qk_norm", false),
                                                   .norm = nn::NormSpec::kLayerWithoutBias,
                                                   .eps_key = "layer_norm_eps",
                                                   .eps = 1e-5,
                                                   .tie_word_embeddings = true,
                                                   .pad_token_id = 0,
                                                   .rope = {8192, 5e5, true}});
  spec.logit_scale = config.positive("logit_scale", 0.0625);
  for (nn::LayerSpec& layer : spec.layers) {
    if (layer.attention.qk_norm) layer.attention.qk_norm->scope = nn::QkNormSpec::kPerHead;
    layer.mlp_branch = {};
    layer.parallel_residual = true;
  }
  return spec;
}

}  // namespace

Family cohere() { return {"cohere", "CohereForCausalLM", "Command R, Aya", cohere_spec}; }

}  // namespace burnish::models
