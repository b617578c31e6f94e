// Qwen3.5 MoE, text only: qwen3_5_text with routed experts and a gated shared expert.

#include "burnish/models/families/shared.h"

namespace burnish::models {
namespace {

nn::DecoderSpec qwen3_5_moe_text_spec(const Fields& config) {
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
          .summary = "Qwen3.5, MoE, text only",
          .make_spec = qwen3_5_moe_text_spec,
          .aliases = {"qwen3_5_moe"},
          .preserved_prefixes = {"mtp.", "model.visual."},
          .wrapper_prefix = std::pair("model.language_model.", "model.")};
}

}  // namespace burnish::models
