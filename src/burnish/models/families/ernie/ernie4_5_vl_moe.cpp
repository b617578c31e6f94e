#include "burnish/models/families/shared.h"

namespace burnish::models {
namespace {

constexpr const char* kResampler = "model.resampler_model.";

/// Text and pictures have experts of their own, which checkpoints number in one row.
void give_both_kinds_of_experts(nn::DecoderSpec& spec, const Fields& text) {
  const auto widths = text.get<std::vector<int64_t>>("moe_intermediate_size", {1536, 512});
  if (widths.size() != 2 || std::ranges::min(widths) < 1 || std::ranges::max(widths) > INT32_MAX)
    text.fail("moe_intermediate_size", "must be two sizes, for text and for pictures");
  const auto kinds = read_layer_types(text, "mlp_layer_types", {"dense", "sparse"});
  spec.router_aux_loss_coef = read_aux_loss_coef(text);
  for_each_layer(spec, [&](nn::LayerSpec& layer, const LayerScope& at) {
    if (kinds.empty() ? at.index == 0 : kinds[at.index] == 0) return;
    const auto make = [&](int64_t width, const char* module) {
      nn::LayerSpec own = layer;
      nn::MoeSpec experts = add_moe(own, at, text,
                                    {{{"moe_num_experts", "num_experts"}, 64},
                                     {{"moe_k", "num_experts_per_tok"}, 6},
                                     {{""}, width},
                                     "mlp",
                                     module});
      experts.router.linear.transposed = experts.router.norm_topk_prob = true;
      experts.router.norm_eps = text.positive("moe_norm_min", 1e-12);
      experts.router.correction_bias = at.name("mlp.moe_statics.e_score_correction_bias");
      experts.router.correction_bias_shape = {2, experts.num_experts};
      return experts;
    };
    nn::MoeSpec second = make(widths[1], "mlp.vision_moe");
    second.first_expert_id = second.num_experts;
    second.router.linear.names[0] += ".weight_1";
    second.router.linear.is_raw_parameter = true;
    layer.experts = make(widths[0], "mlp.text_moe");
    layer.image_experts = second;
    layer.mlp = {};
    if (text.get<int64_t>("moe_num_shared_experts", 2) == 0) return;
    layer.mlp = at.mlp("mlp.shared_experts", widths[0] * text.size("moe_num_shared_experts", 2));
  });
}

nn::VisionOutput resampler(const nn::VisionSpec& vision, double eps, const nn::DecoderSpec& spec) {
  const std::string stem = kResampler;
  const int64_t width = vision.hidden_size * vision.spatial_merge_size * vision.spatial_merge_size;
  nn::VisionOutput tap;
  for (const auto& [join, name] :
       {std::pair{nn::ProjectorStep::kMergePatches, stem + "spatial_linear"},
        {nn::ProjectorStep::kMergeFrames, stem + "temporal_linear"}}) {
    tap.steps.insert(tap.steps.end(), {{join},
                                       linear_step(name + ".fc1", width),
                                       {nn::ProjectorStep::kGelu},
                                       linear_step(name + ".fc2", width),
                                       norm_step(name + ".ln", eps)});
  }
  tap.steps.push_back(linear_step(stem + "mlp", spec.hidden_size));
  tap.steps.push_back(norm_step(stem + "after_norm", spec.final_norm.eps, nn::NormSpec::kRms));
  return tap;
}

nn::DecoderSpec describe_ernie4_5_vl_moe(const Fields& config) {
  const Fields text = text_config(config);
  for (const char* key : {"attention_dropout", "use_bias"}) text.reject_if_set(key);
  nn::DecoderSpec spec =
      standard_decoder(text, {.num_kv_heads = 4,
                              .eps = 1e-5,
                              .rope = {.max_positions = 131072,
                                       .theta = 5e5,
                                       .interleaved = true,
                                       .mrope = {MropeLayout::kTimeLast, {22, 22, 20}}}});
  give_both_kinds_of_experts(spec, text);

  const Fields given = config.object("vision_config");
  if (given.size("temporal_merge_size", 2) != 2)
    given.fail("temporal_merge_size", "is not supported. Use a model with 2");
  const nn::NormSpec norm{"model.vision_tower.ln", given.positive("rms_norm_eps", 1e-6),
                          nn::NormSpec::kLayer};
  nn::VisionSpec vision =
      qwen_vl_tower(given, "model.vision_tower",
                    {1280, 32, 16, 5120, 14, 0, ops::Activation::kQuickGelu}, norm, {"fc1", "fc2"});
  vision.patch.temporal_patch_size = 1;
  vision.patch.embedding.conv_kernel.clear();
  vision.final_norm = norm;
  vision.outputs = {resampler(vision, norm.eps, spec)};
  const auto id = [&](const char* key, int64_t usual) { return config.get(key, usual); };
  vision.image_token_ids = {id("image_token_id", 100295), id("video_token_id", 103367)};
  vision.boundary_token_ids = {id("image_start_token_id", 101304), id("image_end_token_id", 101305),
                               id("video_start_token_id", 101306),
                               id("video_end_token_id", 101307)};
  return with_vision(std::move(spec), config, std::move(vision), "model.language_model.",
                     config.get("tie_word_embeddings", true));
}

}  // namespace

Family ernie4_5_vl_moe() {
  Family family{.model_type = "ernie4_5_vl_moe",
                .architecture = "Ernie4_5_VLMoeForConditionalGeneration",
                .summary = "ERNIE 4.5 VL",
                .make_spec = describe_ernie4_5_vl_moe,
                .legacy_architectures = {"Ernie4_5_VL_MoeForConditionalGeneration"},
                .checkpoint_prefixes = {{"vision_model.", "model.vision_tower."},
                                        {"model.vision_model.", "model.vision_tower."},
                                        {kResampler, kResampler},
                                        {"model.", "model.language_model."}}};
  for (const char* mlp : {"spatial_linear.", "temporal_linear."}) {
    const std::string stem = std::string(kResampler) + mlp;
    for (const auto& [number, name] : {std::pair{"0.", "fc1."}, {"2.", "fc2."}, {"3.", "ln."}})
      family.checkpoint_prefixes.emplace_back(stem + number, stem + name);
  }
  return family;
}

}  // namespace burnish::models
