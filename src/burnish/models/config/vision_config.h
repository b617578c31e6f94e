#pragma once

#include "burnish/models/config/decoder_config.h"
#include "burnish/nn/vision/vision_spec.h"

/// Readers for what vision-language families share.
namespace burnish::models {

/// The language model's config: `text_config`, or in older files the whole. `defaults` is JSON for
/// the fields that it leaves out.
Fields text_config(const Fields& config, const char* defaults = "{}");

/// Joins a tower to a standard decoder, whose modules move from "model." to `stem`.
nn::DecoderSpec with_vision(nn::DecoderSpec spec, const Fields& config, nn::VisionSpec vision,
                            const std::string& stem, bool tied);

struct VisionDefaults {
  int64_t hidden_size = 0;
  int64_t num_layers = 0;
  int64_t num_heads = 0;
  int64_t intermediate_size = 0;
  int64_t patch_size = 0;
  int64_t image_size = 0;  // the side that positions were learnt for, in pixels
  ops::Activation activation = ops::Activation::kGeluTanh;
};

/// SigLIP's layout, under "stem.embeddings", "stem.encoder.layers" and "stem.post_layernorm".
nn::VisionSpec siglip_tower(const Fields& vision, const std::string& stem,
                            const VisionDefaults& defaults,
                            nn::PositionEmbeddingSpec::Interpolation fit);

/// The layout with "stem.patch_embed", "stem.blocks" and rotary positions, which takes patches
/// block by block. `mlp` names its MLPs' projections: two, or with a gate three.
nn::VisionSpec qwen_vl_tower(const Fields& vision, const std::string& stem,
                             const VisionDefaults& defaults, const nn::NormSpec& norm,
                             const std::vector<std::string>& mlp);

/// Half of a head's pairs turn with the row, and half with the column.
nn::Rotary read_axial_rotary(const Fields& vision, int64_t head_dim);

// A projector's steps.
nn::ProjectorStep norm_step(const std::string& name, double eps,
                            nn::NormSpec::Kind kind = nn::NormSpec::kLayer);
nn::ProjectorStep linear_step(const std::string& name, int64_t width, bool bias = true);
/// A norm of each patch or of each block, and then an MLP of each block.
std::vector<nn::ProjectorStep> patch_merger(const nn::VisionSpec& spec,
                                            const nn::ProjectorStep& norm, bool norms_blocks,
                                            const std::array<std::string, 2>& mlp, int64_t width);

}  // namespace burnish::models
