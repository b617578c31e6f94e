// ERNIE 4.5 VL: a ViT with 2D RoPE, a spatial and temporal resampler, M-RoPE, and separate MoE
// experts for text and image tokens.

#include "burnish/models/families/shared.h"

namespace burnish::models {
namespace {

constexpr const char* kResampler = "model.resampler_model.";

/// Text and image tokens have separate experts. Checkpoints number the image experts after the text
/// ones.
void add_text_and_image_experts(nn::DecoderSpec& spec, const Fields& text) {
  const auto expert_sizes = text.get<std::vector<int64_t>>("moe_intermediate_size", {1536, 512});
  if (expert_sizes.size() != 2 || std::ranges::min(expert_sizes) < 1 ||
      std::ranges::max(expert_sizes) > INT32_MAX)
    text.fail("moe_intermediate_size", "must be two sizes, for the text and the image experts");
  const auto mlp_types = read_layer_types(text, "mlp_layer_types", {"dense", "sparse"});
  spec.router_aux_loss_coef = read_aux_loss_coef(text);
  for_each_layer(spec, [&](nn::LayerSpec& layer, const LayerScope& at) {
    if (mlp_types.empty() ? at.index == 0 : mlp_types[at.index] == 0) return;
    const auto make = [&](int64_t features, const char* module) {
      nn::LayerSpec layer_copy = layer;
      nn::MoeSpec experts = add_moe(layer_copy, at, text,
                                    {{{"moe_num_experts", "num_experts"}, 64},
                                     {{"moe_k", "num_experts_per_tok"}, 6},
                                     {{""}, features},
                                     "mlp",
                                     module});
      experts.router.linear.transposed = experts.router.norm_topk_prob = true;
      experts.router.norm_eps = text.positive("moe_norm_min", 1e-12);
      experts.router.correction_bias = at.name("mlp.moe_statics.e_score_correction_bias");
      experts.router.correction_bias_shape = {2, experts.num_experts};
      return experts;
    };
    nn::MoeSpec image_experts = make(expert_sizes[1], "mlp.vision_moe");
    image_experts.first_expert_id = image_experts.num_experts;
    image_experts.router.linear.names[0] += ".weight_1";
    image_experts.router.linear.is_raw_parameter = true;
    layer.experts = make(expert_sizes[0], "mlp.text_moe");
    layer.image_experts = image_experts;
    layer.mlp = {};
    if (text.get<int64_t>("moe_num_shared_experts", 2) == 0) return;
    layer.mlp =
        at.mlp("mlp.shared_experts", expert_sizes[0] * text.size("moe_num_shared_experts", 2));
  });
}

nn::VisionOutput resampler(const nn::VisionSpec& vision, double eps, const nn::DecoderSpec& spec) {
  const std::string prefix = kResampler;
  const int64_t features =
      vision.hidden_size * vision.spatial_merge_size * vision.spatial_merge_size;
  nn::VisionOutput output;
  for (const auto& [merge, name] :
       {std::pair{nn::ProjectorStep::kMergePatches, prefix + "spatial_linear"},
        {nn::ProjectorStep::kMergeFrames, prefix + "temporal_linear"}}) {
    output.steps.insert(output.steps.end(), {{merge},
                                             linear_step(name + ".fc1", features),
                                             {nn::ProjectorStep::kGelu},
                                             linear_step(name + ".fc2", features),
                                             norm_step(name + ".ln", eps)});
  }
  output.steps.push_back(linear_step(prefix + "mlp", spec.hidden_size));
  output.steps.push_back(norm_step(prefix + "after_norm", spec.final_norm.eps, nn::NormSpec::kRms));
  return output;
}

nn::DecoderSpec ernie4_5_vl_moe_spec(const Fields& config) {
  const Fields text = text_config(config);
  for (const char* key : {"attention_dropout", "use_bias"}) text.reject_if_set(key);
  nn::DecoderSpec spec =
      standard_decoder(text, {.num_kv_heads = 4,
                              .eps = 1e-5,
                              .rope = {.max_positions = 131072,
                                       .theta = 5e5,
                                       .interleaved = true,
                                       .mrope = {MropeLayout::kTimeLast, {22, 22, 20}}}});
  add_text_and_image_experts(spec, text);

  const Fields vision_config = config.object("vision_config");
  if (vision_config.size("temporal_merge_size", 2) != 2)
    vision_config.fail("temporal_merge_size", "is not supported. Use a model in which it is 2");
  const nn::NormSpec norm{"model.vision_tower.ln", vision_config.positive("rms_norm_eps", 1e-6),
                          nn::NormSpec::kLayer};
  nn::VisionSpec vision =
      qwen_vl_tower(vision_config, "model.vision_tower",
                    {1280, 32, 16, 5120, 14, 0, ops::Activation::kQuickGelu}, norm, {"fc1", "fc2"});
  vision.patch.temporal_patch_size = 1;
  vision.patch.embedding.conv_kernel.clear();
  vision.final_norm = norm;
  vision.outputs = {resampler(vision, norm.eps, spec)};
  const auto id = [&](const char* key, int64_t fallback) { return config.get(key, fallback); };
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
                .make_spec = ernie4_5_vl_moe_spec,
                .legacy_architectures = {"Ernie4_5_VL_MoeForConditionalGeneration"},
                .checkpoint_prefixes = {{"vision_model.", "model.vision_tower."},
                                        {"model.vision_model.", "model.vision_tower."},
                                        {kResampler, kResampler},
                                        {"model.", "model.language_model."}}};
  for (const char* mlp : {"spatial_linear.", "temporal_linear."}) {
    const std::string prefix = std::string(kResampler) + mlp;
    for (const auto& [number, name] : {std::pair{"0.", "fc1."}, {"2.", "fc2."}, {"3.", "ln."}})
      family.checkpoint_prefixes.emplace_back(prefix + number, prefix + name);
  }
  return family;
}

}  // namespace burnish::models
