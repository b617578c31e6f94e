#include <cmath>

#include "burnish/core/error.h"
#include "burnish/models/families/shared.h"

namespace burnish::models {
namespace {

nn::DecoderSpec describe_qwen3_vl(const Fields& config) {
  return qwen3_vl_with_vision(
      qwen3_vl_decoder(text_config(config), {.head_dim = 128, .num_kv_heads = 32}), config);
}

}  // namespace

nn::DecoderSpec qwen3_vl_decoder(const Fields& text, DecoderDefaults choices) {
  choices.qkv_bias = choices.out_bias = text.get("attention_bias", false);
  choices.qk_norm = true;
  choices.rope = {
      .max_positions = 128000, .theta = 5e5, .mrope = {MropeLayout::kInterleaved, {24, 20, 20}}};
  return standard_decoder(text, choices);
}

nn::DecoderSpec qwen3_vl_with_vision(nn::DecoderSpec spec, const Fields& config) {
  const Fields given = config.object("vision_config");
  const nn::NormSpec norm{.eps = 1e-6, .kind = nn::NormSpec::kLayer};
  nn::VisionSpec vision = qwen_vl_tower(given, "model.visual", {1152, 27, 16, 4304, 16}, norm,
                                        {"linear_fc1", "linear_fc2"});
  vision.patch.embedding.bias = true;
  const int64_t positions = given.size("num_position_embeddings", 2304);
  const int64_t side = std::llround(std::sqrt(positions));
  if (side * side != positions) given.fail("num_position_embeddings", "must be a square number");
  vision.position_embedding = {"model.visual.pos_embed", side,
                               nn::PositionEmbeddingSpec::kBilinearAlignCorners};
  const auto add_tap = [&](int64_t layers, const std::string& name) {
    vision.outputs.push_back(
        {layers, patch_merger(vision, norm_step(name + ".norm", norm.eps), !vision.outputs.empty(),
                              {name + ".linear_fc1", name + ".linear_fc2"}, spec.hidden_size)});
  };
  add_tap(0, "model.visual.merger");
  for (const int64_t index :
       given.get<std::vector<int64_t>>("deepstack_visual_indexes", {8, 16, 24})) {
    if (index < vision.outputs.back().layers || index >= std::ssize(vision.layers))
      given.fail("deepstack_visual_indexes", "must name layers of the tower, in rising order");
    add_tap(index + 1,
            formatted("model.visual.deepstack_merger_list.{}", vision.outputs.size() - 1));
  }
  vision.image_token_ids = qwen2_5_vl_placeholders(config);
  return with_vision(std::move(spec), config, std::move(vision), "model.language_model.",
                     config.get("tie_word_embeddings", false));
}

Family qwen3_vl() {
  return {"qwen3_vl", "Qwen3VLForConditionalGeneration", "Qwen3-VL, dense", describe_qwen3_vl};
}

}  // namespace burnish::models
