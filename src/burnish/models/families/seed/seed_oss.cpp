// Seed-OSS: Llama with QKV biases, and attention and residual dropout.

#include "burnish/models/config/decoder_config.h"

namespace burnish::models {
namespace {

nn::DecoderSpec seed_oss_spec(const Fields& config) {
  nn::DecoderSpec spec =
      standard_decoder(config, {.qkv_bias = config.get("attention_bias", true),
                                .out_bias = config.get("attention_out_bias", false),
                                .mlp_bias = config.get("mlp_bias", false),
                                .head_dim = 128,
                                .num_kv_heads = 8,
                                .dropout = 0.1,
                                .pad_token_id = 1,
                                .rope = {524288}});
  for (nn::LayerSpec& layer : spec.layers)
    layer.residual_dropout = config.probability("residual_dropout", 0.1);
  return spec;
}

}  // namespace

Family seed_oss() { return {"seed_oss", "SeedOssForCausalLM", "Seed-OSS", seed_oss_spec}; }

}  // namespace burnish::models
