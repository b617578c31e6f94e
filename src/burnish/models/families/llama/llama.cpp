// Llama: GQA, RoPE, RMSNorm and SwiGLU. This is the architecture that `standard_decoder` builds.

#include "burnish/models/config/decoder_config.h"

namespace burnish::models {
namespace {

nn::DecoderSpec llama_spec(const Fields& config) {
  const bool bias = config.get("attention_bias", false);
  return standard_decoder(config, {.qkv_bias = bias,
                                   .out_bias = bias,
                                   .mlp_bias = config.get("mlp_bias", false),
                                   .rope = {2048}});
}

}  // namespace

Family llama() {
  return {"llama", "LlamaForCausalLM", "Llama 2 and 3, SmolLM2, TinyLlama", llama_spec};
}

}  // namespace burnish::models
