#pragma once

#include "burnish/nn/vision/image_tokens.h"
#include "burnish/ops/runtime/tensor.h"

/// The vision tower's input, prepared on the host.
namespace burnish::nn {

/// [patches, patch features] from a processor's pixel values. Patches are ordered by frame, then by
/// merge block.
Tensor patchify(const VisionSpec& spec, const PatchGrid& grid, const Tensor& pixels);

/// Packs frames of any size without padding. With window attention, each window's patches are made
/// contiguous, so that the queries that see a key form an interval.
class PatchLayout {
 public:
  explicit PatchLayout(const VisionSpec& spec) : spec_(spec) {}

  void add(const PatchGrid& grid);

  [[nodiscard]] int64_t size() const { return std::ssize(points); }

  // For each patch, in packed order.
  std::vector<int64_t> sources;       // its index in the input order
  std::vector<Rotary::Point> points;  // its row and column
  data::Intervals frames;
  data::Intervals windows;
  /// The position embedding rows that it interpolates, the same number for every patch.
  std::vector<int64_t> position_rows;
  std::vector<float> position_weights;

 private:
  /// Along one axis: each patch's one or two position indices, with their weights.
  struct Sample {
    int64_t index = 0;
    float weight = 1;
  };
  using Samples = std::vector<std::vector<Sample>>;

  [[nodiscard]] Samples interpolate(int64_t size) const;
  void add_block(const PatchGrid& grid, int64_t frame_start, int64_t row, int64_t column);
  void add_positions(const PatchGrid& grid, int64_t first);

  const VisionSpec& spec_;
};

}  // namespace burnish::nn
