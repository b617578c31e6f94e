// Qwen3.5, text only: Qwen3-Next's hybrid of Gated DeltaNet and gated GQA, with dense MLPs. The
// vision tower and MTP layers are preserved, but not loaded.

#include "burnish/models/families/shared.h"

namespace burnish::models {
namespace {

nn::DecoderSpec qwen3_5_text_spec(const Fields& config) {
  return qwen3_next_decoder(config, 4, false);
}

}  // namespace

Family qwen3_5_text() {
  return {.model_type = "qwen3_5_text",
          .architecture = "Qwen3_5ForCausalLM",
          .summary = "Qwen3.5, dense, text only",
          .make_spec = qwen3_5_text_spec,
          .aliases = {"qwen3_5"},
          .preserved_prefixes = {"mtp.", "model.visual."},
          .wrapper_prefix = std::pair("model.language_model.", "model.")};
}

}  // namespace burnish::models
