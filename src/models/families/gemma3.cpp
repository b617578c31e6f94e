#include <cmath>

#include "burnish/models/families/shared.h"

namespace burnish::models {
namespace {

nn::DecoderSpec describe_gemma3(const Fields& config) {
  // The published configs leave out whatever has its default.
  nn::DecoderSpec spec = gemma3_text().describe(text_config(config, R"({
      "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216,
      "num_hidden_layers": 26, "num_attention_heads": 8})"));
  spec.logit_cap = 0;  // transformers applies none in this class

  nn::VisionSpec vision = encoder_tower(config.object("vision_config"), "model.vision_tower",
                                        {768, 12, 12, 3072, 16, 224}, nn::PositionTable::kNever);
  const int64_t tokens = config.size("mm_tokens_per_image", 256);
  const int64_t side = std::llround(std::sqrt(tokens));
  const int64_t patches = vision.table.value().side;
  if (side * side != tokens || patches % side != 0)
    config.fail("mm_tokens_per_image", "must be a square whose side divides the tower's");
  vision.block = patches / side;
  vision.pools = vision.seen_whole = true;
  const std::string stem = "model.multi_modal_projector.";
  nn::ProjectorStep out = projecting(stem + "mm_input_projection_weight", spec.width, false);
  out.linear.transposed = out.linear.is_bare = true;
  vision.taps = {{.steps = {normalising(stem + "mm_soft_emb_norm", vision.final_norm.value().eps,
                                        nn::NormSpec::kRmsFromOne),
                            out}}};
  vision.placeholders = {
      config.get("image_token_id", config.get<int64_t>("image_token_index", 262144))};
  return with_vision(std::move(spec), config, std::move(vision), "model.language_model.",
                     config.get("tie_word_embeddings", true));
}

}  // namespace

Family gemma3() {
  return {.model_type = "gemma3",
          .architecture = "Gemma3ForConditionalGeneration",
          .summary = "Gemma 3, with vision",
          .describe = describe_gemma3,
          .buffers = {".rotary_emb.inv_freq", ".position_ids"},
          .left_out = {"model.vision_tower.head."},
          .stored_as = {{"language_model.model.", "model.language_model."},
                        {"language_model.lm_head.", "lm_head."},
                        {"vision_tower.vision_model.", "model.vision_tower."},
                        {"vision_tower.", "model.vision_tower."},
                        {"model.vision_tower.vision_model.", "model.vision_tower."},
                        {"multi_modal_projector.", "model.multi_modal_projector."}}};
}

}  // namespace burnish::models
