#include "burnish/models/families/shared.h"

namespace burnish::models {
namespace {

nn::DecoderSpec describe_gemma3_text(const Fields& config) {
  config.reject_if_set("attn_logit_softcapping");
  return gemma2_decoder(
      config,
      {.qk_norm = true, .rope = {.max_positions = 131072, .theta = 1e6, .local_theta = 1e4}},
      all_but_every(config.size("sliding_window_pattern", 6)), 0);
}

}  // namespace

Family gemma3_text() {
  return {"gemma3_text", "Gemma3ForCausalLM", "Gemma 3, text only", describe_gemma3_text};
}

}  // namespace burnish::models
