// Qwen3-VL MoE: qwen3_vl with Qwen3 MoE's experts, which its checkpoints store stacked.

#include "burnish/models/families/shared.h"

namespace burnish::models {
namespace {

nn::DecoderSpec qwen3_vl_moe_spec(const Fields& config) {
  const Fields text = text_config(config);
  nn::DecoderSpec spec = qwen3_vl_decoder(text, {.num_kv_heads = 16, .intermediate_size = 5632});
  add_qwen2_moe(spec, text,
                {{{"num_experts", "num_local_experts"}, 60},
                 {{"num_experts_per_tok"}, 4},
                 {{"moe_intermediate_size"}, 1408}},
                true, {});
  for (nn::LayerSpec& layer : spec.layers) {
    if (!layer.experts) continue;
    layer.experts->stacked = true;
    if (layer.experts->intermediate_size == spec.hidden_size ||
        2 * layer.experts->intermediate_size == spec.hidden_size) {
      text.fail("moe_intermediate_size",
                "makes the expert weights square, so their shape cannot show whether they are "
                "transposed. Use a size other than hidden_size or half of it");
    }
  }
  return qwen3_vl_with_vision(std::move(spec), config);
}

}  // namespace

Family qwen3_vl_moe() {
  return {"qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration", "Qwen3-VL, MoE", qwen3_vl_moe_spec};
}

}  // namespace burnish::models
