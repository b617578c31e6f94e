#pragma once

#include "burnish/nn/vision/image_tokens.h"
#include "burnish/ops/runtime/tensor.h"

/// The tower's input, worked out on the host.
namespace burnish::nn {

/// [patches, patch size] from a processor's pixels. Patches go frame by frame and block by block.
Tensor patchify(const VisionSpec& spec, const PatchGrid& grid, const Tensor& pixels);

/// Frames of any sizes, end to end with no padding. Where layers have windows, each window's
/// patches are moved together, so that an interval of queries describes who sees a key.
class PatchLayout {
 public:
  explicit PatchLayout(const VisionSpec& spec) : spec_(spec) {}

  void add(const PatchGrid& grid);

  [[nodiscard]] int64_t size() const { return std::ssize(points); }

  // For each patch, in the order that is computed in.
  std::vector<int64_t> sources;       // its place in the order that it came in
  std::vector<Rotary::Point> points;  // its row and column
  data::Intervals frames;
  data::Intervals windows;
  /// The rows of the position table that it is a weighted sum of, the same number for each.
  std::vector<int64_t> position_rows;
  std::vector<float> position_weights;

 private:
  /// Along one axis: for each patch, one or two of the table's lines with their weights.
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
