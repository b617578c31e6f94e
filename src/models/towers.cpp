#include "burnish/models/towers.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "burnish/core/error.h"
#include "burnish/models/rope_config.h"

namespace burnish::models {
namespace {

void move_modules(nn::DecoderSpec& spec, const std::string& stem) {
  constexpr std::string_view kUsual = "model.";
  const auto move = [&](std::string& name) {
    if (name.starts_with(kUsual)) name.replace(0, kUsual.size(), stem);
  };
  const auto move_all = [&](nn::LinearSpec& linear) { std::ranges::for_each(linear.names, move); };
  move(spec.embedding);
  move(spec.final_norm.name);
  for (nn::LayerSpec& layer : spec.layers) {
    for (auto* norm : {&layer.attention_branch.before, &layer.attention_branch.after,
                       &layer.mlp_branch.before, &layer.mlp_branch.after}) {
      if (*norm) move((*norm)->name);
    }
    for (auto* linear : {&layer.attention.qkv, &layer.attention.out, &layer.mlp.in, &layer.mlp.out})
      move_all(*linear);
    if (auto& norms = layer.attention.norms) {
      move(norms->query.name);
      move(norms->key.name);
    }
    for (auto* given : {&layer.experts, &layer.picture_experts}) {
      if (!*given) continue;
      nn::ExpertsSpec& experts = **given;
      move_all(experts.router.linear);
      for (std::string* name :
           {&experts.name, &experts.module, &experts.router.module, &experts.router.bias})
        move(*name);
    }
  }
}

/// With no names.
nn::LayerSpec tower_layer(const Fields& vision, int64_t width, const char* heads_key,
                          const TowerSizes& defaults) {
  const int64_t heads = vision.size(heads_key, defaults.heads);
  if (width % heads != 0) vision.fail(heads_key, "must divide hidden_size");
  vision.refuse_if_set("attention_dropout");
  return {
      .attention = {.heads = heads,
                    .kv_heads = heads,
                    .head_dim = width / heads,
                    .value_dim = width / heads,
                    .scale = 1 / std::sqrt(width / heads)},
      .mlp = nn::MlpSpec{.width = vision.size("intermediate_size", defaults.mlp_width),
                         .activation = read_activation(vision, "hidden_act", defaults.activation)}};
}

}  // namespace

Fields text_config(const Fields& config, const char* defaults) {
  const Fields given = config.has("text_config") ? config.object("text_config") : config;
  Json own = Json::parse(defaults);
  own.update(given.json());
  Fields text(std::move(own), given.place());
  refuse_unknown_ways(text);
  return text;
}

nn::DecoderSpec with_vision(nn::DecoderSpec spec, const Fields& config, nn::VisionSpec vision,
                            const std::string& stem, bool tied) {
  move_modules(spec, stem);
  spec.tied_head = tied;
  for (nn::Rotary& rotary : spec.rotaries) rotary.settings.clear();
  if (vision.taps.size() > spec.layers.size())
    config.fail("vision_config", "must feed fewer layers than the language model has");
  if (vision.block > 1024) config.fail("vision_config", "joins too many patches into a token");
  spec.vision = std::make_shared<const nn::VisionSpec>(std::move(vision));
  return spec;
}

nn::VisionSpec encoder_tower(const Fields& vision, const std::string& stem,
                             const TowerSizes& defaults, nn::PositionTable::Fit fit) {
  const int64_t patch = small_size(vision, "patch_size", defaults.patch);
  const int64_t channels = small_size(vision, "num_channels", 3);
  const double eps = vision.positive("layer_norm_eps", 1e-6);
  const auto norm = [&](const std::string& name) {
    return nn::NormSpec{name, eps, nn::NormSpec::kLayer};
  };
  nn::VisionSpec spec{
      .width = vision.size("hidden_size", defaults.width),
      .patch = nn::PatchSpec{.side = patch,
                             .channels = channels,
                             .embedding = {.names = {stem + ".embeddings.patch_embedding"},
                                           .bias = true,
                                           .kernel = {channels, patch, patch}}},
      .table = nn::PositionTable{stem + ".embeddings.position_embedding",
                                 vision.size("image_size", defaults.image) / patch, fit},
      .final_norm = norm(stem + ".post_layernorm")};
  if (spec.table->side == 0 || spec.table->side > 4096)
    vision.fail("image_size", "must be from 1 to 4096 times patch_size");
  spec.layers.assign(read_layer_count(vision, "num_hidden_layers", defaults.layers),
                     tower_layer(vision, spec.width, "num_attention_heads", defaults));
  for (int64_t index = 0; nn::LayerSpec& layer : spec.layers) {
    const std::string at = layer_name(index++, "", stem + ".encoder.layers");
    layer.attention_branch.before = norm(at + "layer_norm1");
    layer.attention.qkv = {
        {at + "self_attn.q_proj", at + "self_attn.k_proj", at + "self_attn.v_proj"}, true};
    layer.attention.out = {{at + "self_attn.out_proj"}, true};
    layer.mlp_branch.before = norm(at + "layer_norm2");
    layer.mlp.in = {{at + "mlp.fc1"}, true};
    layer.mlp.out = {{at + "mlp.fc2"}, true};
  }
  return spec;
}

nn::VisionSpec block_tower(const Fields& vision, const std::string& stem,
                           const TowerSizes& defaults, const nn::NormSpec& norm,
                           const std::vector<std::string>& mlp) {
  const int64_t patch = small_size(vision, "patch_size", defaults.patch);
  const int64_t channels = small_size(vision, "in_channels", 3);
  const int64_t depth = small_size(vision, "temporal_patch_size", 2);
  nn::VisionSpec spec{.width = vision.size("hidden_size", defaults.width),
                      .patch = nn::PatchSpec{nn::PatchSpec::kByBlocks,
                                             patch,
                                             channels,
                                             depth,
                                             {.names = {stem + ".patch_embed.proj"},
                                              .kernel = {channels, depth, patch, patch}}},
                      .block = small_size(vision, "spatial_merge_size", 2)};
  spec.layers.assign(read_layer_count(vision, "depth", defaults.layers),
                     tower_layer(vision, spec.width, "num_heads", defaults));
  spec.rotary = read_axial_rotary(vision, spec.layers[0].attention.head_dim);
  for (int64_t index = 0; nn::LayerSpec& layer : spec.layers) {
    const std::string at = layer_name(index++, "", stem + ".blocks");
    layer.attention_branch.before = {at + "norm1", norm.eps, norm.kind};
    layer.attention.qkv = {{at + "attn.qkv"}, true};
    layer.attention.out = {{at + "attn.proj"}, true};
    layer.attention.rotary = 0;
    layer.mlp_branch.before = {at + "norm2", norm.eps, norm.kind};
    layer.mlp.gated = mlp.size() > 2;
    layer.mlp.in.bias = true;
    for (const std::string& name : std::span(mlp).first(mlp.size() - 1))
      layer.mlp.in.names.push_back(formatted("{}mlp.{}", at, name));
    layer.mlp.out = {{at + "mlp." + mlp.back()}, true};
  }
  return spec;
}

nn::Rotary read_axial_rotary(const Fields& vision, int64_t head_dim) {
  require_head_size(vision, "hidden_size", head_dim);
  if (head_dim % 4 != 0) vision.fail("hidden_size", "must give each head a multiple of 4 elements");
  const Fields rope = vision.object("rope_parameters");
  static_cast<void>(rope.choice("rope_type", {"axial", "default"}));
  const double theta = rope.positive("rope_theta", 1e4);
  const int64_t each = head_dim / 4;
  nn::Rotary rotary;
  std::vector<double> rates;
  for (int64_t pair = 0; pair < 2 * each; ++pair) {
    rates.push_back(std::pow(theta, -static_cast<double>(pair % each) / static_cast<double>(each)));
    rotary.axes.push_back(pair < each ? 0 : 1);
  }
  rotary.frequencies = [rates](int64_t /*length*/) { return rates; };
  return rotary;
}

nn::ProjectorStep normalising(const std::string& name, double eps, nn::NormSpec::Kind kind) {
  return {nn::ProjectorStep::kNorm, {name, eps, kind}};
}

nn::ProjectorStep projecting(const std::string& name, int64_t width, bool bias) {
  return {nn::ProjectorStep::kLinear, {}, {{name}, bias}, width};
}

std::vector<nn::ProjectorStep> merging(const nn::VisionSpec& spec, const nn::ProjectorStep& norm,
                                       bool norms_blocks, const std::array<std::string, 2>& mlp,
                                       int64_t width) {
  std::vector<nn::ProjectorStep> steps{{nn::ProjectorStep::kJoinBlocks},
                                       projecting(mlp[0], spec.width * spec.block * spec.block),
                                       {nn::ProjectorStep::kGelu},
                                       projecting(mlp[1], width)};
  steps.insert(steps.begin() + (norms_blocks ? 1 : 0), norm);
  return steps;
}

}  // namespace burnish::models
