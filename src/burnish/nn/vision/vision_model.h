#pragma once

#include "burnish/data/pixel_prefetcher.h"
#include "burnish/nn/vision/projector.h"
#include "burnish/nn/vision/tower.h"
#include "burnish/nn/vision/tower_cache.h"

namespace burnish::nn {

/// What a batch's pictures give this rank's rows of the residual stream.
struct VisionEmbeddings {
  Tensor rows;       // undefined if it has no picture's token
  Tensors features;  // for each tap
  bool requires_grad = false;

  /// The tokens' embeddings, with the pictures' in place.
  [[nodiscard]] Tensor scatter_into(const Tensor& embeddings) const;
  /// The stream after so many layers, with what a deeper tap adds there.
  [[nodiscard]] Residual add_deepstack(const Residual& state, int64_t layers) const;
};

/// A tower and its projector. Each rank has all of both, and encodes the pictures whose tokens it
/// has. No rank waits for another here, so one may have none.
class VisionModel {
 public:
  VisionModel(Parameters& model, std::shared_ptr<const VisionSpec> spec, int64_t width,
              StageOwnership holding);

  [[nodiscard]] VisionEmbeddings encode(const data::Batch& batch, int64_t recomputed) const;
  /// Within a Session, starts on the pixels that `see` is going to need.
  void prefetch(const data::Batch& batch) const;

  /// While it lives, pixels are made ahead. With a cache, a frozen tower sees each picture once.
  class PrefetchScope {
   public:
    explicit PrefetchScope(const VisionModel* vision, std::optional<VisionTowerCache> cache = {});
    ~PrefetchScope();
    PrefetchScope(const PrefetchScope&) = delete;
    PrefetchScope& operator=(const PrefetchScope&) = delete;

   private:
    const VisionModel* vision_;  // null if there is none, or it is in a session already
  };

  [[nodiscard]] Parameters& tower_parameters() const { return tower_parameters_; }
  [[nodiscard]] Parameters& projector_parameters() const { return projector_parameters_; }
  /// Of the parts that are not frozen.
  [[nodiscard]] std::vector<Adaptable*> adaptables();

 private:
  /// The different pictures that this rank needs, and which of their tokens go to which rows.
  struct LocalImages {
    data::Images images;
    std::vector<int64_t> tokens;
    std::vector<int64_t> rows;
  };

  [[nodiscard]] LocalImages local_images(const data::Batch& batch) const;
  /// As far as nothing trains: the tower's outputs, or the projector's.
  [[nodiscard]] Tensor frozen_outputs(const data::Images& pictures,
                                      const ForwardContext& ctx) const;
  [[nodiscard]] Tensor run_tower(const data::Images& pictures, const ForwardContext& ctx,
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
