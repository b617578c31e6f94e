#include "burnish/models/families/shared.h"

namespace burnish::models {
namespace {

nn::DecoderSpec describe_qwen2_5_vl(const Fields& config) {
  const Fields text = text_config(config, R"({"max_window_layers": 80})");
  nn::DecoderSpec spec =
      standard_decoder(text, {.qkv_bias = true,
                              .kv_heads = 8,
                              .eps = 1e-5,
                              .rope = RopeStyle{.positions = 32768,
                                                .theta = 1e6,
                                                .axes = {RopeAxes::kInSections, {16, 24, 24}}},
                              .windows = switched_windows(text)});

  const Fields given = config.object("vision_config");
  const nn::NormSpec norm{.eps = 1e-6};
  nn::VisionSpec vision =
      block_tower(given, "model.visual", {3584, 32, 16, 3420, 14, 0, ops::Activation::kSilu}, norm,
                  {"gate_proj", "up_proj", "down_proj"});
  const auto whole = given.get<std::vector<int64_t>>("fullatt_block_indexes", {7, 15, 23, 31});
  const int64_t window = given.size("window_size", 112) / vision.block / vision.patch.side;
  if (window == 0) given.fail("window_size", "must cover the patches of one token");
  for (int64_t index = 0; nn::LayerSpec& layer : vision.layers)
    layer.attention.reach.window = std::ranges::count(whole, index++) > 0 ? 0 : window;
  const std::string merger = "model.visual.merger.";
  vision.taps = {{.steps = merging(vision, normalising(merger + "ln_q", norm.eps, norm.kind), false,
                                   {merger + "mlp.0", merger + "mlp.2"}, spec.width)}};
  vision.placeholders = qwen2_5_vl_placeholders(config);
  vision.positions_a_second = given.positive("tokens_per_second", 4);
  const bool tied = spec.tied_head || config.get("tie_word_embeddings", false);
  return with_vision(std::move(spec), config, std::move(vision), "model.language_model.", tied);
}

}  // namespace

std::vector<int64_t> qwen2_5_vl_placeholders(const Fields& config) {
  return {config.get<int64_t>("image_token_id", 151655),
          config.get<int64_t>("video_token_id", 151656)};
}

Family qwen2_5_vl() {
  return {.model_type = "qwen2_5_vl",
          .architecture = "Qwen2_5_VLForConditionalGeneration",
          .summary = "Qwen2.5-VL",
          .describe = describe_qwen2_5_vl,
          .stored_as = {{"visual.", "model.visual."}, {"model.", "model.language_model."}}};
}

}  // namespace burnish::models
