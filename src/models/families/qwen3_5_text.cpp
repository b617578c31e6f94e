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
          .describe = describe_qwen3_5_text,
          .also_reads = {"qwen3_5"},
          .left_out = {"mtp.", "model.visual."},
          .wrapped_as = std::pair("model.language_model.", "model.")};
}

}  // namespace burnish::models
