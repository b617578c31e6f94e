#include "burnish/models/families/shared.h"

namespace burnish::models {
namespace {

nn::DecoderSpec describe_idefics3(const Fields& config) {
  if (!config.has("text_config")) config.fail("text_config", "is missing. Add it");
  const Fields text = text_config(config, R"({
      "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
      "num_hidden_layers": 32, "num_attention_heads": 32})");
  static_cast<void>(text.choice("model_type", {"llama"}));
  nn::DecoderSpec spec = llama().describe(text);

  nn::VisionSpec vision = encoder_tower(config.object("vision_config"), "model.vision_model",
                                        {1152, 12, 16, 3072, 32, 224}, nn::PositionTable::kNearest);
  vision.block = config.size("scale_factor", 2);
  vision.taps = {
      {.steps = {{nn::ProjectorStep::kJoinBlocks},
                 projecting("model.connector.modality_projection.proj", spec.width, false)}}};
  vision.placeholders = {config.get<int64_t>("image_token_id", 128257)};
  return with_vision(std::move(spec), config, std::move(vision), "model.text_model.",
                     config.get("tie_word_embeddings", false));
}

}  // namespace

Family idefics3() {
  return {"idefics3", "Idefics3ForConditionalGeneration", "SmolVLM and Idefics3",
          describe_idefics3};
}

Family smolvlm() {
  return {"smolvlm", "SmolVLMForConditionalGeneration", "SmolVLM2", describe_idefics3};
}

}  // namespace burnish::models
