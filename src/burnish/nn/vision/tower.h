#pragma once

#include "burnish/nn/layers/transformer_layer.h"
#include "burnish/nn/vision/patches.h"

namespace burnish::nn {

/// A vision transformer (ViT), built from the same layers as the language model.
class VisionTower {
 public:
  /// The spec must outlive it.
  VisionTower(Parameters& parameters, const VisionSpec& spec);

  /// The hidden states of all of the spec's outputs, concatenated: one row per patch, or with
  /// `average_pool` per merge block. `pixels` is called for each image in order. The first
  /// `recomputed` layers are checkpointed.
  [[nodiscard]] Tensor forward(std::span<const data::Image> images,
                               const std::function<Tensor(const data::Image&)>& pixels,
                               const ForwardContext& ctx, int64_t recomputed) const;

  [[nodiscard]] std::vector<Adaptable*> adaptables();

  /// The patches that it encodes at once, unless a single frame has more.
  static int64_t patches_per_chunk(at::Device device);

 private:
  [[nodiscard]] Tensor forward_chunk(const Tensors& patches, const PatchLayout& layout,
                                     ForwardContext ctx, int64_t recomputed) const;
  [[nodiscard]] Tensor embed(const Tensor& patches, const PatchLayout& layout,
                             const ForwardContext& ctx) const;
  [[nodiscard]] ForwardContext::MixerContext make_mixer_context(const PatchLayout& layout) const;
  [[nodiscard]] at::Device device() const { return weights_.weights().value.device(); }

  const VisionSpec& spec_;
  const FlatBuffer& weights_;
  Linear patch_embedding_;
  const ops::Weight* position_embedding_ = nullptr;
  std::vector<TransformerLayer> layers_;
  std::optional<ResidualBranch> final_norm_;
};

}  // namespace burnish::nn
