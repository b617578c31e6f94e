// PaddleOCR-VL: a native-resolution SigLIP encoder with 2D RoPE, a patch merger, and a dense
// ERNIE 4.5 decoder with M-RoPE.

#include "burnish/models/config/vision_config.h"

namespace burnish::models {
namespace {

nn::DecoderSpec paddleocr_vl_spec(const Fields& config) {
  const Fields text = text_config(config);
  const bool bias = text.get("use_bias", false);
  nn::DecoderSpec spec = standard_decoder(
      text,
      {.qkv_bias = bias,
       .out_bias = bias,
       .mlp_bias = bias,
       .head_dim = 128,
       .num_kv_heads = 2,
       .eps = 1e-5,
       .pad_token_id = 0,
       .rope = {
           .max_positions = 131072, .theta = 5e5, .mrope = {MropeLayout::kChunked, {16, 24, 24}}}});
  for (nn::LayerSpec& layer : spec.layers) layer.attention.dropout = 0;

  const Fields vision_config = config.object("vision_config");
  nn::VisionSpec vision =
      siglip_tower(vision_config, "model.visual.vision_model", {1152, 27, 16, 4304, 14, 384},
                   nn::PositionEmbeddingSpec::kBilinear);
  vision.patch.order = nn::PatchSpec::kByRows;
  vision.spatial_merge_size = bounded_size(vision_config, "spatial_merge_size", 2);
  vision.rotary = read_axial_rotary(vision_config, vision.layers[0].attention.head_dim);
  for (nn::LayerSpec& layer : vision.layers) layer.attention.rotary = 0;
  vision.outputs = {
      {.steps = patch_merger(vision, norm_step("model.projector.pre_norm", 1e-5), false,
                             {"model.projector.linear_1", "model.projector.linear_2"},
                             spec.hidden_size)}};
  vision.image_token_ids = {config.get<int64_t>("image_token_id", 100295)};
  const bool tied = spec.tie_word_embeddings || config.get("tie_word_embeddings", true);
  return with_vision(std::move(spec), config, std::move(vision), "model.language_model.", tied);
}

}  // namespace

Family paddleocr_vl() {
  return {
      .model_type = "paddleocr_vl",
      .architecture = "PaddleOCRVLForConditionalGeneration",
      .summary = "PaddleOCR-VL",
      .make_spec = paddleocr_vl_spec,
      .preserved_prefixes = {"model.visual.vision_model.head.",
                             "model.visual.vision_model.embeddings.packing_position_embedding."},
      .checkpoint_prefixes = {{"visual.", "model.visual."},
                              {"mlp_AR.", "model.projector."},
                              {"model.", "model.language_model."}}};
}

}  // namespace burnish::models
