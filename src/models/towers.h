#pragma once

#include "burnish/models/standard.h"
#include "burnish/nn/vision_spec.h"

/// Readers for what vision-language families share.
namespace burnish::models {

/// The language model's config: `text_config`, or in older files the whole. `defaults` is JSON for
/// the fields that it leaves out.
Fields text_config(const Fields& config, const char* defaults = "{}");

/// Joins a tower to a standard decoder, whose modules move from "model." to `stem`.
nn::DecoderSpec with_vision(nn::DecoderSpec spec, const Fields& config, nn::VisionSpec vision,
                            const std::string& stem, bool tied);

struct TowerSizes {
  int64_t width = 0;
  int64_t layers = 0;
  int64_t heads = 0;
  int64_t mlp_width = 0;
  int64_t patch = 0;
  int64_t image = 0;  // the side that positions were learnt for, in pixels
  ops::Activation activation = ops::Activation::kGeluTanh;
};

/// SigLIP's layout, under "stem.embeddings", "stem.encoder.layers" and "stem.post_layernorm".
nn::VisionSpec encoder_tower(const Fields& vision, const std::string& stem,
                             const TowerSizes& defaults, nn::PositionTable::Fit fit);

/// The layout with "stem.patch_embed", "stem.blocks" and rotary positions, which takes patches
/// block by block. `mlp` names its MLPs' projections: two, or with a gate three.
nn::VisionSpec block_tower(const Fields& vision, const std::string& stem,
                           const TowerSizes& defaults, const nn::NormSpec& norm,
                           const std::vector<std::string>& mlp);

/// Half of a head's pairs turn with the row, and half with the column.
nn::Rotary read_axial_rotary(const Fields& vision, int64_t head_dim);

// A projector's steps.
nn::ProjectorStep normalising(const std::string& name, double eps,
                              nn::NormSpec::Kind kind = nn::NormSpec::kLayer);
nn::ProjectorStep projecting(const std::string& name, int64_t width, bool bias = true);
/// A norm of each patch or of each block, and then an MLP of each block.
std::vector<nn::ProjectorStep> merging(const nn::VisionSpec& spec, const nn::ProjectorStep& norm,
                                       bool norms_blocks, const std::array<std::string, 2>& mlp,
                                       int64_t width);

}  // namespace burnish::models
