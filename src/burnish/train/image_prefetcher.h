#pragma once

#include "burnish/nn/backbone.h"
#include "burnish/nn/vision/vision_model.h"
#include "burnish/train/options.h"

namespace burnish::train {

/// For the length of a run: preprocesses images ahead of their step, and caches a frozen vision
/// tower's outputs on disk.
class ImagePrefetcher {
 public:
  /// Collective. Outputs are cached only if `images_repeat`.
  ImagePrefetcher(const nn::Backbone& model, const TrainOptions& options, bool images_repeat);
  ~ImagePrefetcher();
  ImagePrefetcher(const ImagePrefetcher&) = delete;
  ImagePrefetcher& operator=(const ImagePrefetcher&) = delete;

 private:
  store::Path folder_;  // set on the rank that removes it
  std::optional<nn::VisionModel::PrefetchScope> prefetch_;
};

}  // namespace burnish::train
