#pragma once

#include "burnish/data/pixel_prefetcher.h"
#include "burnish/nn/vision/projector.h"
#include "burnish/nn/vision/tower.h"
#include "burnish/nn/vision/tower_cache.h"

namespace burnish::nn {

/// The image features for this rank's rows of the residual stream.
struct VisionEmbeddings {
  Tensor rows;       // undefined if this rank has no image token
  Tensors features;  // one for each of the spec's outputs
  bool requires_grad = false;

  /// The token embeddings, with those of image tokens replaced.
  [[nodiscard]] Tensor scatter_into(const Tensor& embeddings) const;
  /// DeepStack: adds the features that belong after the first `layers` decoder layers, if any.
  [[nodiscard]] Residual add_deepstack(const Residual& state, int64_t layers) const;
};

/// A vision tower and its projector, replicated on every rank. A rank encodes the images whose
/// tokens it holds. There are no collectives here, so a rank may have no images.
class VisionModel {
 public:
  VisionModel(Parameters& model, std::shared_ptr<const VisionSpec> spec, int64_t hidden_size,
              StageOwnership ownership);

  [[nodiscard]] VisionEmbeddings encode(const data::Batch& batch, int64_t recomputed) const;
  /// Within a PrefetchScope, starts preprocessing the images that `encode` will need.
  void prefetch(const data::Batch& batch) const;

  /// While it lives, images are preprocessed in the background. With a cache, a frozen tower
  /// encodes each image once.
  class PrefetchScope {
   public:
    explicit PrefetchScope(const VisionModel* vision, std::optional<VisionTowerCache> cache = {});
    ~PrefetchScope();
    PrefetchScope(const PrefetchScope&) = delete;
    PrefetchScope& operator=(const PrefetchScope&) = delete;

   private:
    const VisionModel* vision_;  // null without a vision model, or inside another scope
  };

  [[nodiscard]] Parameters& tower_parameters() const { return tower_parameters_; }
  [[nodiscard]] Parameters& projector_parameters() const { return projector_parameters_; }
  /// Only those of the parts that are not frozen.
  [[nodiscard]] std::vector<Adaptable*> adaptables();

 private:
  /// The distinct images that this rank needs, and which of their tokens go to which rows.
  struct LocalImages {
    data::Images images;
    std::vector<int64_t> tokens;
    std::vector<int64_t> rows;
  };

  [[nodiscard]] LocalImages local_images(const data::Batch& batch) const;
  /// The output of the frozen part: the tower's, or the projector's if that is frozen too.
  [[nodiscard]] Tensor frozen_outputs(const data::Images& images, const ForwardContext& ctx) const;
  [[nodiscard]] Tensor run_tower(const data::Images& images, const ForwardContext& ctx,
                                 int64_t recomputed) const;
  [[nodiscard]] bool trains() const {
    return !tower_parameters_.frozen || !projector_parameters_.frozen;
  }
  [[nodiscard]] const Tensor& values() const { return tower_parameters_.matrices.weights().value; }

  std::shared_ptr<const VisionSpec> spec_;
  int64_t hidden_size_;
  bool on_this_stage_;
  Parameters& tower_parameters_;
  Parameters& projector_parameters_;
  VisionTower tower_;
  Projector projector_;
  mutable std::optional<data::PixelPrefetcher> queue_;
  mutable std::optional<VisionTowerCache> cache_;
};

}  // namespace burnish::nn
