// Mistral: Llama with optional sliding-window attention.

#include "burnish/models/config/decoder_config.h"

namespace burnish::models {
namespace {

nn::DecoderSpec mistral_spec(const Fields& config) {
  const int64_t window = read_sliding_window(config, 4096);
  return standard_decoder(config, {.num_kv_heads = 8,
                                   .rope = {131072},
                                   .windows = windows_from_layer_types(
                                       config, window, [=](int64_t) { return window > 0; })});
}

}  // namespace

Family mistral() {
  return {"mistral", "MistralForCausalLM", "Mistral, Mistral NeMo, Ministral", mistral_spec};
}

}  // namespace burnish::models
