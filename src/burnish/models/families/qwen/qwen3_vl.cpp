// Qwen3-VL: a ViT whose intermediate features are added to early decoder layers (DeepStack), and a
// Qwen3 decoder with interleaved M-RoPE.

#include <cmath>

#include "burnish/core/error.h"
#include "burnish/models/families/shared.h"

namespace burnish::models {
namespace {

nn::DecoderSpec qwen3_vl_spec(const Fields& config) {
  return qwen3_vl_with_vision(
      qwen3_vl_decoder(text_config(config), {.head_dim = 128, .num_kv_heads = 32}), config);
}

}  // namespace

nn::DecoderSpec qwen3_vl_decoder(const Fields& text, DecoderDefaults defaults) {
  defaults.qkv_bias = defaults.out_bias = text.get("attention_bias", false);
  defaults.qk_norm = true;
  defaults.rope = {
      .max_positions = 128000, .theta = 5e5, .mrope = {MropeLayout::kInterleaved, {24, 20, 20}}};
  return standard_decoder(text, defaults);
}

nn::DecoderSpec qwen3_vl_with_vision(nn::DecoderSpec spec, const Fields& config) {
  const Fields vision_config = config.object("vision_config");
  const nn::NormSpec norm{.eps = 1e-6, .kind = nn::NormSpec::kLayer};
  nn::VisionSpec vision = qwen_vl_tower(vision_config, "model.visual", {1152, 27, 16, 4304, 16},
                                        norm, {"linear_fc1", "linear_fc2"});
  vision.patch.embedding.bias = true;
  const int64_t positions = vision_config.size("num_position_embeddings", 2304);
  const int64_t side = std::llround(std::sqrt(positions));
  if (side * side != positions)
    vision_config.fail("num_position_embeddings", "must be a square number");
  vision.position_embedding = {"model.visual.pos_embed", side,
                               nn::PositionEmbeddingSpec::kBilinearAlignCorners};
  const auto add_output = [&](int64_t layers, const std::string& name) {
    vision.outputs.push_back(
        {layers, patch_merger(vision, norm_step(name + ".norm", norm.eps), !vision.outputs.empty(),
                              {name + ".linear_fc1", name + ".linear_fc2"}, spec.hidden_size)});
  };
  add_output(0, "model.visual.merger");
  for (const int64_t index :
       vision_config.get<std::vector<int64_t>>("deepstack_visual_indexes", {8, 16, 24})) {
    if (index < vision.outputs.back().layers || index >= std::ssize(vision.layers))
      vision_config.fail("deepstack_visual_indexes",
                         "must name layers of the vision tower, in ascending order");
    add_output(index + 1,
               formatted("model.visual.deepstack_merger_list.{}", vision.outputs.size() - 1));
  }
  vision.image_token_ids = qwen2_5_vl_image_token_ids(config);
  return with_vision(std::move(spec), config, std::move(vision), "model.language_model.",
                     config.get("tie_word_embeddings", false));
}

Family qwen3_vl() {
  return {"qwen3_vl", "Qwen3VLForConditionalGeneration", "Qwen3-VL, dense", qwen3_vl_spec};
}

}  // namespace burnish::models
