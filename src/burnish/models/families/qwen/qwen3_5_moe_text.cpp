#include "burnish/models/families/shared.h"

namespace burnish::models {
namespace {

nn::DecoderSpec describe_qwen3_5_moe_text(const Fields& config) {
  nn::DecoderSpec spec = qwen3_next_decoder(config, 2, false);
  add_qwen2_moe(
      spec, config,
      {{{"num_experts"}, 256}, {{"num_experts_per_tok"}, 8}, {{"moe_intermediate_size"}, 512}},
      true, 512);
  return spec;
}

}  // namespace

Family qwen3_5_moe_text() {
  return {.model_type = "qwen3_5_moe_text",
          .architecture = "Qwen3_5MoeForCausalLM",
          .summary = "Qwen3.5, with experts, text only",
          .make_spec = describe_qwen3_5_moe_text,
          .aliases = {"qwen3_5_moe"},
          .preserved_prefixes = {"mtp.", "model.visual."},
          .wrapper_prefix = std::pair("model.language_model.", "model.")};
}

}  // namespace burnish::models
