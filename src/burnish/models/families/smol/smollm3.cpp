// SmolLM3: Llama with GQA, and no RoPE (NoPE) in every fourth layer.

#include "burnish/models/config/decoder_config.h"

namespace burnish::models {
namespace {

nn::DecoderSpec smollm3_spec(const Fields& config) {
  const bool bias = config.get("attention_bias", false);
  const std::vector<bool> uses_rope = rope_layers(config);
  const int64_t window = read_sliding_window(config, 0);
  const bool has_window = window > 0 && config.get("use_sliding_window", false);
  nn::DecoderSpec spec = standard_decoder(
      config, {.qkv_bias = bias,
               .out_bias = bias,
               .mlp_bias = config.get("mlp_bias", false),
               .num_kv_heads = 4,
               .tie_word_embeddings = true,
               .pad_token_id = 128004,
               .rope = {32768, 2e6},
               .windows = windows_from_layer_types(config, window, [&](int64_t index) {
                 return has_window && !uses_rope[index];
               })});
  for_each_layer(spec, [&](nn::LayerSpec& layer, const LayerScope& at) {
    if (!uses_rope[at.index]) layer.attention.rotary.reset();
  });
  return spec;
}

}  // namespace

Family smollm3() { return {"smollm3", "SmolLM3ForCausalLM", "SmolLM3", smollm3_spec}; }

}  // namespace burnish::models
