#pragma once

#include "burnish/data/pixel_queue.h"
#include "burnish/nn/projector.h"
#include "burnish/nn/tower.h"
#include "burnish/nn/tower_cache.h"

namespace burnish::nn {

/// What a batch's pictures give this rank's rows of the residual stream.
struct Sight {
  Tensor rows;       // undefined if it has no picture's token
  Tensors features;  // for each tap
  bool trains = false;

  /// The tokens' embeddings, with the pictures' in place.
  [[nodiscard]] Tensor placed_in(const Tensor& embeddings) const;
  /// The stream after so many layers, with what a deeper tap adds there.
  [[nodiscard]] Residual added_to(const Residual& state, int64_t layers) const;
};

/// A tower and its projector. Each rank has all of both, and encodes the pictures whose tokens it
/// has. No rank waits for another here, so one may have none.
class Vision {
 public:
  Vision(Parameters& model, std::shared_ptr<const VisionSpec> spec, int64_t width, Holding holding);

  [[nodiscard]] Sight see(const data::Batch& batch, int64_t recomputed) const;
  /// Within a Session, starts on the pixels that `see` is going to need.
  void foresee(const data::Batch& batch) const;

  /// While it lives, pixels are made ahead. With a cache, a frozen tower sees each picture once.
  class Session {
   public:
    explicit Session(const Vision* vision, std::optional<TowerCache> cache = {});
    ~Session();
    Session(const Session&) = delete;
    Session& operator=(const Session&) = delete;

   private:
    const Vision* vision_;  // null if there is none, or it is in a session already
  };

  [[nodiscard]] Parameters& tower_parameters() const { return tower_parameters_; }
  [[nodiscard]] Parameters& projector_parameters() const { return projector_parameters_; }
  /// Of the parts that are not frozen.
  [[nodiscard]] std::vector<Adaptable*> adaptables();

 private:
  /// The different pictures that this rank needs, and which of their tokens go to which rows.
  struct Need {
    data::Pictures pictures;
    std::vector<int64_t> tokens;
    std::vector<int64_t> rows;
  };

  [[nodiscard]] Need need_of(const data::Batch& batch) const;
  /// As far as nothing trains: the tower's outputs, or the projector's.
  [[nodiscard]] Tensor frozen_outputs(const data::Pictures& pictures, const Pass& pass) const;
  [[nodiscard]] Tensor through_tower(const data::Pictures& pictures, const Pass& pass,
                                     int64_t recomputed) const;
  [[nodiscard]] bool trains() const {
    return !tower_parameters_.frozen || !projector_parameters_.frozen;
  }
  [[nodiscard]] const Tensor& values() const { return tower_parameters_.matrices.weights().value; }

  std::shared_ptr<const VisionSpec> spec_;
  int64_t width_;
  bool is_held_;
  Parameters& tower_parameters_;
  Parameters& projector_parameters_;
  Tower tower_;
  Projector projector_;
  mutable std::optional<data::PixelQueue> queue_;
  mutable std::optional<TowerCache> cache_;
};

}  // namespace burnish::nn
