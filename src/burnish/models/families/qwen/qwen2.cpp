// Qwen2: Llama with QKV biases and an optional sliding window.

#include "burnish/models/config/decoder_config.h"

namespace burnish::models {
namespace {

nn::DecoderSpec qwen2_spec(const Fields& config) {
  return standard_decoder(config, {.qkv_bias = true,
                                   .num_kv_heads = 32,
                                   .rope = {32768},
                                   .windows = qwen_sliding_windows(config)});
}

}  // namespace

Family qwen2() { return {"qwen2", "Qwen2ForCausalLM", "Qwen2 and Qwen2.5", qwen2_spec}; }

}  // namespace burnish::models
