// Qwen2.5-VL: a ViT with window attention and 2D RoPE, a patch merger, and a Qwen2 decoder with
// M-RoPE.

#include "burnish/models/families/shared.h"

namespace burnish::models {
namespace {

nn::DecoderSpec qwen2_5_vl_spec(const Fields& config) {
  const Fields text = text_config(config, R"({"max_window_layers": 80})");
  nn::DecoderSpec spec =
      standard_decoder(text, {.qkv_bias = true,
                              .num_kv_heads = 8,
                              .eps = 1e-5,
                              .rope = RopeDefaults{.max_positions = 32768,
                                                   .theta = 1e6,
                                                   .mrope = {MropeLayout::kChunked, {16, 24, 24}}},
                              .windows = qwen_sliding_windows(text)});

  const Fields vision_config = config.object("vision_config");
  const nn::NormSpec norm{.eps = 1e-6};
  nn::VisionSpec vision = qwen_vl_tower(vision_config, "model.visual",
                                        {3584, 32, 16, 3420, 14, 0, ops::Activation::kSilu}, norm,
                                        {"gate_proj", "up_proj", "down_proj"});
  const auto full_attention_layers =
      vision_config.get<std::vector<int64_t>>("fullatt_block_indexes", {7, 15, 23, 31});
  const int64_t window =
      vision_config.size("window_size", 112) / vision.spatial_merge_size / vision.patch.patch_size;
  if (window == 0)
    vision_config.fail("window_size", "must be at least patch_size * spatial_merge_size");
  for (int64_t index = 0; nn::LayerSpec& layer : vision.layers)
    layer.attention.window.size =
        std::ranges::count(full_attention_layers, index++) > 0 ? 0 : window;
  const std::string merger = "model.visual.merger.";
  vision.outputs = {
      {.steps = patch_merger(vision, norm_step(merger + "ln_q", norm.eps, norm.kind), false,
                             {merger + "mlp.0", merger + "mlp.2"}, spec.hidden_size)}};
  vision.image_token_ids = qwen2_5_vl_image_token_ids(config);
  vision.tokens_per_second = vision_config.positive("tokens_per_second", 4);
  const bool tied = spec.tie_word_embeddings || config.get("tie_word_embeddings", false);
  return with_vision(std::move(spec), config, std::move(vision), "model.language_model.", tied);
}

}  // namespace

std::vector<int64_t> qwen2_5_vl_image_token_ids(const Fields& config) {
  return {config.get<int64_t>("image_token_id", 151655),
          config.get<int64_t>("video_token_id", 151656)};
}

Family qwen2_5_vl() {
  return {
      .model_type = "qwen2_5_vl",
      .architecture = "Qwen2_5_VLForConditionalGeneration",
      .summary = "Qwen2.5-VL",
      .make_spec = qwen2_5_vl_spec,
      .checkpoint_prefixes = {{"visual.", "model.visual."}, {"model.", "model.language_model."}}};
}

}  // namespace burnish::models
