#include <cmath>

#include "burnish/models/families/shared.h"

namespace burnish::models {
namespace {

nn::DecoderSpec describe_gemma3(const Fields& config) {
  // The published configs leave out whatever has its default.
  nn::DecoderSpec spec = gemma3_text().make_spec(text_config(config, R"({
      "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216,
      "num_hidden_layers": 26, "num_attention_heads": 8})"));
  spec.final_logit_softcapping = 0;  // transformers applies none in this class

  nn::VisionSpec vision =
      siglip_tower(config.object("vision_config"), "model.vision_tower",
                   {768, 12, 12, 3072, 16, 224}, nn::PositionEmbeddingSpec::kNone);
  const int64_t tokens = config.size("mm_tokens_per_image", 256);
  const int64_t side = std::llround(std::sqrt(tokens));
  const int64_t patches = vision.position_embedding.value().grid_size;
  if (side * side != tokens || patches % side != 0)
    config.fail("mm_tokens_per_image", "must be a square whose side divides the tower's");
  vision.spatial_merge_size = patches / side;
  vision.average_pool = vision.bidirectional_images = true;
  const std::string stem = "model.multi_modal_projector.";
  nn::ProjectorStep out = linear_step(stem + "mm_input_projection_weight", spec.hidden_size, false);
  out.linear.transposed = out.linear.is_raw_parameter = true;
  vision.outputs = {{.steps = {norm_step(stem + "mm_soft_emb_norm", vision.final_norm.value().eps,
                                         nn::NormSpec::kRmsZeroCentered),
                               out}}};
  vision.image_token_ids = {
      config.get("image_token_id", config.get<int64_t>("image_token_index", 262144))};
  return with_vision(std::move(spec), config, std::move(vision), "model.language_model.",
                     config.get("tie_word_embeddings", true));
}

}  // namespace

Family gemma3() {
  return {.model_type = "gemma3",
          .architecture = "Gemma3ForConditionalGeneration",
          .summary = "Gemma 3, with vision",
          .make_spec = describe_gemma3,
          .buffer_suffixes = {".rotary_emb.inv_freq", ".position_ids"},
          .preserved_prefixes = {"model.vision_tower.head."},
          .checkpoint_prefixes = {{"language_model.model.", "model.language_model."},
                                  {"language_model.lm_head.", "lm_head."},
                                  {"vision_tower.vision_model.", "model.vision_tower."},
                                  {"vision_tower.", "model.vision_tower."},
                                  {"model.vision_tower.vision_model.", "model.vision_tower."},
                                  {"multi_modal_projector.", "model.multi_modal_projector."}}};
}

}  // namespace burnish::models
