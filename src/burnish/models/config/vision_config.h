#pragma once

#include "burnish/models/config/decoder_config.h"
#include "burnish/nn/vision/vision_spec.h"

/// Config readers shared by the vision-language families.
namespace burnish::models {

/// The language model's config: `text_config`, or the top level in older files. `defaults` is JSON
/// for the fields that it omits.
Fields text_config(const Fields& config, const char* defaults = "{}");

/// Attaches a vision tower to a standard decoder, whose module prefix changes from "model." to
/// `prefix`.
nn::DecoderSpec with_vision(nn::DecoderSpec spec, const Fields& config, nn::VisionSpec vision,
                            const std::string& prefix, bool tied);

struct VisionDefaults {
  int64_t hidden_size = 0;
  int64_t num_layers = 0;
  int64_t num_heads = 0;
  int64_t intermediate_size = 0;
  int64_t patch_size = 0;
  int64_t image_size = 0;  // the resolution of the learned position embedding, in pixels
  ops::Activation activation = ops::Activation::kGeluTanh;
};

/// A SigLIP encoder: PREFIX.embeddings, PREFIX.encoder.layers and PREFIX.post_layernorm.
nn::VisionSpec siglip_tower(const Fields& vision, const std::string& prefix,
                            const VisionDefaults& defaults,
                            nn::PositionEmbeddingSpec::Interpolation interpolation);

/// A Qwen2-VL encoder with 2D RoPE: PREFIX.patch_embed and PREFIX.blocks. The patches of one merged
/// token are adjacent. `mlp` names the MLP's projections: two, or three if it is gated.
nn::VisionSpec qwen_vl_tower(const Fields& vision, const std::string& prefix,
                             const VisionDefaults& defaults, const nn::NormSpec& norm,
                             const std::vector<std::string>& mlp);

/// 2D RoPE: half of the frequencies rotate by the patch's row, and half by its column.
nn::Rotary read_axial_rotary(const Fields& vision, int64_t head_dim);

// Steps of a multimodal projector.
nn::ProjectorStep norm_step(const std::string& name, double eps,
                            nn::NormSpec::Kind kind = nn::NormSpec::kLayer);
nn::ProjectorStep linear_step(const std::string& name, int64_t out_features, bool bias = true);
/// A norm, before or after adjacent patches are concatenated, then a two-layer MLP.
std::vector<nn::ProjectorStep> patch_merger(const nn::VisionSpec& spec,
                                            const nn::ProjectorStep& norm, bool norm_after_merge,
                                            const std::array<std::string, 2>& mlp,
                                            int64_t hidden_size);

}  // namespace burnish::models
