#include "burnish/models/config/vision_config.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "burnish/core/error.h"
#include "burnish/models/config/rope_config.h"

namespace burnish::models {
namespace {

void rename_modules(nn::DecoderSpec& spec, const std::string& prefix) {
  constexpr std::string_view kDefaultPrefix = "model.";
  const auto move = [&](std::string& name) {
    if (name.starts_with(kDefaultPrefix)) name.replace(0, kDefaultPrefix.size(), prefix);
  };
  const auto move_all = [&](nn::LinearSpec& linear) { std::ranges::for_each(linear.names, move); };
  move(spec.embedding);
  move(spec.final_norm.name);
  for (nn::LayerSpec& layer : spec.layers) {
    for (auto* norm : {&layer.attention_branch.pre_norm, &layer.attention_branch.post_norm,
                       &layer.mlp_branch.pre_norm, &layer.mlp_branch.post_norm}) {
      if (*norm) move((*norm)->name);
    }
    for (auto* linear : {&layer.attention.qkv_proj, &layer.attention.o_proj, &layer.mlp.up_proj,
                         &layer.mlp.down_proj})
      move_all(*linear);
    if (auto& norms = layer.attention.qk_norm) {
      move(norms->query.name);
      move(norms->key.name);
    }
    for (auto* given : {&layer.experts, &layer.image_experts}) {
      if (!*given) continue;
      nn::MoeSpec& experts = **given;
      move_all(experts.router.linear);
      for (std::string* name : {&experts.name, &experts.module, &experts.router.module,
                                &experts.router.correction_bias})
        move(*name);
    }
  }
}

/// A vision encoder layer, without its module names.
nn::LayerSpec tower_layer(const Fields& vision, int64_t hidden_size, const char* heads_key,
                          const VisionDefaults& defaults) {
  const int64_t num_heads = vision.size(heads_key, defaults.num_heads);
  if (hidden_size % num_heads != 0) vision.fail(heads_key, "must divide hidden_size");
  vision.reject_if_set("attention_dropout");
  return {.attention = {.num_heads = num_heads,
                        .num_kv_heads = num_heads,
                        .head_dim = hidden_size / num_heads,
                        .v_head_dim = hidden_size / num_heads,
                        .scale = 1 / std::sqrt(hidden_size / num_heads)},
          .mlp = nn::MlpSpec{
              .intermediate_size = vision.size("intermediate_size", defaults.intermediate_size),
              .activation = read_activation(vision, "hidden_act", defaults.activation)}};
}

}  // namespace

Fields text_config(const Fields& config, const char* defaults) {
  const Fields given = config.has("text_config") ? config.object("text_config") : config;
  Json merged = Json::parse(defaults);
  merged.update(given.json());
  Fields text(std::move(merged), given.source());
  reject_unsupported_fields(text);
  return text;
}

nn::DecoderSpec with_vision(nn::DecoderSpec spec, const Fields& config, nn::VisionSpec vision,
                            const std::string& prefix, bool tied) {
  rename_modules(spec, prefix);
  spec.tie_word_embeddings = tied;
  for (nn::Rotary& rotary : spec.rotaries) rotary.rope_parameters.clear();
  if (vision.outputs.size() > spec.layers.size())
    config.fail("vision_config",
                "must have fewer DeepStack outputs than the language model has layers");
  if (vision.spatial_merge_size > 1024)
    config.fail("vision_config", "must merge at most 1024 x 1024 patches into one token");
  spec.vision = std::make_shared<const nn::VisionSpec>(std::move(vision));
  return spec;
}

nn::VisionSpec siglip_tower(const Fields& vision, const std::string& prefix,
                            const VisionDefaults& defaults,
                            nn::PositionEmbeddingSpec::Interpolation interpolation) {
  const int64_t patch = bounded_size(vision, "patch_size", defaults.patch_size);
  const int64_t channels = bounded_size(vision, "num_channels", 3);
  const double eps = vision.positive("layer_norm_eps", 1e-6);
  const auto norm = [&](const std::string& name) {
    return nn::NormSpec{name, eps, nn::NormSpec::kLayer};
  };
  nn::VisionSpec spec{
      .hidden_size = vision.size("hidden_size", defaults.hidden_size),
      .patch = nn::PatchSpec{.patch_size = patch,
                             .num_channels = channels,
                             .embedding = {.names = {prefix + ".embeddings.patch_embedding"},
                                           .bias = true,
                                           .conv_kernel = {channels, patch, patch}}},
      .position_embedding =
          nn::PositionEmbeddingSpec{prefix + ".embeddings.position_embedding",
                                    vision.size("image_size", defaults.image_size) / patch,
                                    interpolation},
      .final_norm = norm(prefix + ".post_layernorm")};
  if (spec.position_embedding->grid_size == 0 || spec.position_embedding->grid_size > 4096)
    vision.fail("image_size", "must be from 1 to 4096 times patch_size");
  spec.layers.assign(read_num_layers(vision, "num_hidden_layers", defaults.num_layers),
                     tower_layer(vision, spec.hidden_size, "num_attention_heads", defaults));
  for (int64_t index = 0; nn::LayerSpec& layer : spec.layers) {
    const std::string at = layer_name(index++, "", prefix + ".encoder.layers");
    layer.attention_branch.pre_norm = norm(at + "layer_norm1");
    layer.attention.qkv_proj = {
        {at + "self_attn.q_proj", at + "self_attn.k_proj", at + "self_attn.v_proj"}, true};
    layer.attention.o_proj = {{at + "self_attn.out_proj"}, true};
    layer.mlp_branch.pre_norm = norm(at + "layer_norm2");
    layer.mlp.up_proj = {{at + "mlp.fc1"}, true};
    layer.mlp.down_proj = {{at + "mlp.fc2"}, true};
  }
  return spec;
}

nn::VisionSpec qwen_vl_tower(const Fields& vision, const std::string& prefix,
                             const VisionDefaults& defaults, const nn::NormSpec& norm,
                             const std::vector<std::string>& mlp) {
  const int64_t patch = bounded_size(vision, "patch_size", defaults.patch_size);
  const int64_t channels = bounded_size(vision, "in_channels", 3);
  const int64_t temporal_patch_size = bounded_size(vision, "temporal_patch_size", 2);
  nn::VisionSpec spec{
      .hidden_size = vision.size("hidden_size", defaults.hidden_size),
      .patch = nn::PatchSpec{nn::PatchSpec::kByBlocks,
                             patch,
                             channels,
                             temporal_patch_size,
                             {.names = {prefix + ".patch_embed.proj"},
                              .conv_kernel = {channels, temporal_patch_size, patch, patch}}},
      .spatial_merge_size = bounded_size(vision, "spatial_merge_size", 2)};
  spec.layers.assign(read_num_layers(vision, "depth", defaults.num_layers),
                     tower_layer(vision, spec.hidden_size, "num_heads", defaults));
  spec.rotary = read_axial_rotary(vision, spec.layers[0].attention.head_dim);
  for (int64_t index = 0; nn::LayerSpec& layer : spec.layers) {
    const std::string at = layer_name(index++, "", prefix + ".blocks");
    layer.attention_branch.pre_norm = {at + "norm1", norm.eps, norm.kind};
    layer.attention.qkv_proj = {{at + "attn.qkv"}, true};
    layer.attention.o_proj = {{at + "attn.proj"}, true};
    layer.attention.rotary = 0;
    layer.mlp_branch.pre_norm = {at + "norm2", norm.eps, norm.kind};
    layer.mlp.gated = mlp.size() > 2;
    layer.mlp.up_proj.bias = true;
    for (const std::string& name : std::span(mlp).first(mlp.size() - 1))
      layer.mlp.up_proj.names.push_back(formatted("{}mlp.{}", at, name));
    layer.mlp.down_proj = {{at + "mlp." + mlp.back()}, true};
  }
  return spec;
}

nn::Rotary read_axial_rotary(const Fields& vision, int64_t head_dim) {
  check_head_dim(vision, "hidden_size", head_dim);
  if (head_dim % 4 != 0) vision.fail("hidden_size", "must give a head_dim that is a multiple of 4");
  const Fields rope = vision.object("rope_parameters");
  static_cast<void>(rope.choice("rope_type", {"axial", "default"}));
  const double theta = rope.positive("rope_theta", 1e4);
  const int64_t per_axis = head_dim / 4;
  nn::Rotary rotary;
  std::vector<double> inv_freq;
  for (int64_t pair = 0; pair < 2 * per_axis; ++pair) {
    inv_freq.push_back(
        std::pow(theta, -static_cast<double>(pair % per_axis) / static_cast<double>(per_axis)));
    rotary.mrope_axes.push_back(pair < per_axis ? 0 : 1);
  }
  rotary.frequencies = [inv_freq](int64_t /*length*/) { return inv_freq; };
  return rotary;
}

nn::ProjectorStep norm_step(const std::string& name, double eps, nn::NormSpec::Kind kind) {
  return {nn::ProjectorStep::kNorm, {name, eps, kind}};
}

nn::ProjectorStep linear_step(const std::string& name, int64_t out_features, bool bias) {
  return {nn::ProjectorStep::kLinear, {}, {{name}, bias}, out_features};
}

std::vector<nn::ProjectorStep> patch_merger(const nn::VisionSpec& spec,
                                            const nn::ProjectorStep& norm, bool norm_after_merge,
                                            const std::array<std::string, 2>& mlp,
                                            int64_t hidden_size) {
  std::vector<nn::ProjectorStep> steps{
      {nn::ProjectorStep::kMergePatches},
      linear_step(mlp[0], spec.hidden_size * spec.spatial_merge_size * spec.spatial_merge_size),
      {nn::ProjectorStep::kGelu},
      linear_step(mlp[1], hidden_size)};
  steps.insert(steps.begin() + (norm_after_merge ? 1 : 0), norm);
  return steps;
}

}  // namespace burnish::models
