#pragma once

#include "burnish/nn/decoder.h"
#include "burnish/train/options.h"

namespace burnish::train {

/// For the length of a run: pixels that are made ahead, and a folder of a frozen tower's outputs.
class Viewing {
 public:
  /// Every rank must make it. Outputs are kept only if pictures `come_again`.
  Viewing(const nn::Decoder& model, const TrainOptions& options, bool come_again);
  ~Viewing();
  Viewing(const Viewing&) = delete;
  Viewing& operator=(const Viewing&) = delete;

 private:
  store::Path folder_;  // set on the rank that removes it
  std::optional<nn::Vision::Session> session_;
};

}  // namespace burnish::train
