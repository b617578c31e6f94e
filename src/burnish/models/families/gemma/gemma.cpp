// Gemma: MHA or MQA, GeGLU, zero-centered RMSNorm, and tied embeddings scaled by sqrt(hidden_size).

#include <cmath>

#include "burnish/models/config/decoder_config.h"

namespace burnish::models {
namespace {

nn::DecoderSpec gemma_spec(const Fields& config) {
  const bool bias = config.get("attention_bias", false);
  nn::DecoderSpec spec = standard_decoder(config, {.qkv_bias = bias,
                                                   .out_bias = bias,
                                                   .norm = nn::NormSpec::kRmsZeroCentered,
                                                   .head_dim = 256,
                                                   .num_kv_heads = 16,
                                                   .activation = ops::Activation::kGeluTanh,
                                                   .tie_word_embeddings = true,
                                                   .pad_token_id = 0,
                                                   .rope = {8192}});
  spec.embedding_scale = std::sqrt(spec.hidden_size);
  // The published configs say gelu, but the models were trained with the tanh approximation.
  for (nn::LayerSpec& layer : spec.layers) {
    if (layer.mlp.activation == ops::Activation::kGelu)
      layer.mlp.activation = ops::Activation::kGeluTanh;
  }
  return spec;
}

}  // namespace

Family gemma() { return {"gemma", "GemmaForCausalLM", "Gemma, CodeGemma", gemma_spec}; }

}  // namespace burnish::models
