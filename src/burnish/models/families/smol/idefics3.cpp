// Idefics3: a SigLIP encoder, a pixel-shuffle connector and a Llama decoder.

#include "burnish/models/families/shared.h"

namespace burnish::models {
namespace {

nn::DecoderSpec idefics3_spec(const Fields& config) {
  if (!config.has("text_config")) config.fail("text_config", "is missing. Add it");
  const Fields text = text_config(config, R"({
      "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
      "num_hidden_layers": 32, "num_attention_heads": 32})");
  static_cast<void>(text.choice("model_type", {"llama"}));
  nn::DecoderSpec spec = llama().make_spec(text);

  nn::VisionSpec vision =
      siglip_tower(config.object("vision_config"), "model.vision_model",
                   {1152, 12, 16, 3072, 32, 224}, nn::PositionEmbeddingSpec::kNearest);
  vision.spatial_merge_size = config.size("scale_factor", 2);
  vision.outputs = {{.steps = {{nn::ProjectorStep::kMergePatches},
                               linear_step("model.connector.modality_projection.proj",
                                           spec.hidden_size, false)}}};
  vision.image_token_ids = {config.get<int64_t>("image_token_id", 128257)};
  return with_vision(std::move(spec), config, std::move(vision), "model.text_model.",
                     config.get("tie_word_embeddings", false));
}

}  // namespace

Family idefics3() {
  return {"idefics3", "Idefics3ForConditionalGeneration", "SmolVLM and Idefics3", idefics3_spec};
}

}  // namespace burnish::models
