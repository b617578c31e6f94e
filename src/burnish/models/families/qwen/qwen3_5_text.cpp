#include "burnish/models/families/shared.h"

namespace burnish::models {
namespace {

nn::DecoderSpec describe_qwen3_5_text(const Fields& config) {
  return qwen3_next_decoder(config, 4, false);
}

}  // namespace

Family qwen3_5_text() {
  return {.model_type = "qwen3_5_text",
          .architecture = "Qwen3_5ForCausalLM",
          .summary = "Qwen3.5, dense, text only",
          .make_spec = describe_qwen3_5_text,
          .aliases = {"qwen3_5"},
          .preserved_prefixes = {"mtp.", "model.visual."},
          .wrapper_prefix = std::pair("model.language_model.", "model.")};
}

}  // namespace burnish::models
