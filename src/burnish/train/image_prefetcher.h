#pragma once

#include "burnish/nn/decoder.h"
#include "burnish/train/options.h"

namespace burnish::train {

/// For the length of a run: pixels that are made ahead, and a folder of a frozen tower's outputs.
class ImagePrefetcher {
 public:
  /// Every rank must make it. Outputs are kept only if pictures `come_again`.
  ImagePrefetcher(const nn::Decoder& model, const TrainOptions& options, bool come_again);
  ~ImagePrefetcher();
  ImagePrefetcher(const ImagePrefetcher&) = delete;
  ImagePrefetcher& operator=(const ImagePrefetcher&) = delete;

 private:
  store::Path folder_;  // set on the rank that removes it
  std::optional<nn::VisionModel::PrefetchScope> session_;
};

}  // namespace burnish::train
