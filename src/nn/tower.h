#pragma once

#include "burnish/nn/layer.h"
#include "burnish/nn/patches.h"

namespace burnish::nn {

/// A vision transformer, on the same layers as the language model.
class Tower {
 public:
  /// The spec must outlive it.
  Tower(Parameters& parameters, const VisionSpec& spec);

  /// Each tap's states side by side, with a row for each patch of the pictures, or if it pools for
  /// each block. `pixels` is asked for each picture in turn. So many `recomputed` layers keep only
  /// their input.
  [[nodiscard]] Tensor forward(std::span<const data::Picture> pictures,
                               const std::function<Tensor(const data::Picture&)>& pixels,
                               const Pass& pass, int64_t recomputed) const;

  [[nodiscard]] std::vector<Adaptable*> adaptables();

  /// The patches that it works on at once, unless one frame has more.
  static int64_t run_patches(at::Device device);

 private:
  [[nodiscard]] Tensor run(const Tensors& patches, const PatchLayout& layout, Pass pass,
                           int64_t recomputed) const;
  [[nodiscard]] Tensor embed(const Tensor& patches, const PatchLayout& layout,
                             const Pass& pass) const;
  [[nodiscard]] Pass::Mixing mixing_for(const PatchLayout& layout) const;
  [[nodiscard]] at::Device device() const { return weights_.weights().value.device(); }

  const VisionSpec& spec_;
  const FlatGroup& weights_;
  Linear embedding_;
  const ops::Weight* table_ = nullptr;
  std::vector<Layer> layers_;
  std::optional<Branch> exit_;
};

}  // namespace burnish::nn
