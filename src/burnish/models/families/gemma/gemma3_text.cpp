// Gemma 3, text only: Gemma 2 with QK norm instead of the attention soft cap, and five
// sliding-window layers for each global one, with their own RoPE theta.

#include "burnish/models/families/shared.h"

namespace burnish::models {
namespace {

nn::DecoderSpec gemma3_text_spec(const Fields& config) {
  config.reject_if_set("attn_logit_softcapping");
  return gemma2_decoder(
      config,
      {.qk_norm = true, .rope = {.max_positions = 131072, .theta = 1e6, .local_theta = 1e4}},
      all_but_every(config.size("sliding_window_pattern", 6)), 0);
}

}  // namespace

Family gemma3_text() {
  return {"gemma3_text", "Gemma3ForCausalLM", "Gemma 3, text only", gemma3_text_spec};
}

}  // namespace burnish::models
