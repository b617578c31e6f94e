// ERNIE 4.5, dense: GQA with interleaved RoPE, and SwiGLU.

#include "burnish/models/config/decoder_config.h"

namespace burnish::models {
namespace {

nn::DecoderSpec ernie4_5_spec(const Fields& config) {
  config.reject_if_set("attention_dropout");
  const bool bias = config.get("use_bias", false);
  return standard_decoder(config, {.qkv_bias = bias,
                                   .out_bias = bias,
                                   .mlp_bias = bias,
                                   .head_dim = 128,
                                   .num_kv_heads = 2,
                                   .eps = 1e-5,
                                   .tie_word_embeddings = true,
                                   .pad_token_id = 0,
                                   .rope = {131072, 5e5, true}});
}

}  // namespace

Family ernie4_5() { return {"ernie4_5", "Ernie4_5ForCausalLM", "ERNIE 4.5, dense", ernie4_5_spec}; }

}  // namespace burnish::models
