// Qwen3: GQA with QK norm, and SwiGLU.

#include "burnish/models/config/decoder_config.h"

namespace burnish::models {
namespace {

nn::DecoderSpec qwen3_spec(const Fields& config) {
  const bool bias = config.get("attention_bias", false);
  return standard_decoder(config, {.qkv_bias = bias,
                                   .out_bias = bias,
                                   .qk_norm = true,
                                   .head_dim = 128,
                                   .num_kv_heads = 32,
                                   .rope = {32768},
                                   .windows = qwen_sliding_windows(config)});
}

}  // namespace

Family qwen3() { return {"qwen3", "Qwen3ForCausalLM", "Qwen3, dense", qwen3_spec}; }

}  // namespace burnish::models
