// Gemma 3 with vision: a SigLIP encoder, average pooling, and the gemma3_text decoder. An image's
// tokens attend to each other bidirectionally.

#include <cmath>

#include "burnish/models/families/shared.h"

namespace burnish::models {
namespace {

nn::DecoderSpec gemma3_spec(const Fields& config) {
  // The published configs omit every field that has its default value.
  nn::DecoderSpec spec = gemma3_text().make_spec(text_config(config, R"({
      "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216,
      "num_hidden_layers": 26, "num_attention_heads": 8})"));
  spec.final_logit_softcapping = 0;  // transformers' multimodal class does not apply it

  nn::VisionSpec vision =
      siglip_tower(config.object("vision_config"), "model.vision_tower",
                   {768, 12, 12, 3072, 16, 224}, nn::PositionEmbeddingSpec::kNone);
  const int64_t tokens = config.size("mm_tokens_per_image", 256);
  const int64_t side = std::llround(std::sqrt(tokens));
  const int64_t patches = vision.position_embedding.value().grid_size;
  if (side * side != tokens || patches % side != 0)
    config.fail("mm_tokens_per_image",
                "must be a square number whose root divides the vision tower's patches per side");
  vision.spatial_merge_size = patches / side;
  vision.average_pool = vision.bidirectional_images = true;
  const std::string prefix = "model.multi_modal_projector.";
  nn::ProjectorStep out =
      linear_step(prefix + "mm_input_projection_weight", spec.hidden_size, false);
  out.linear.transposed = out.linear.is_raw_parameter = true;
  vision.outputs = {{.steps = {norm_step(prefix + "mm_soft_emb_norm", vision.final_norm.value().eps,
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
          .make_spec = gemma3_spec,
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
