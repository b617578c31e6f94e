#pragma once

#include <algorithm>

#include "burnish/nn/spec.h"

/// A vision tower and its projector, as data.
namespace burnish::nn {

struct PatchSpec {
  /// How the processor lays out a picture's pixels.
  enum Order : uint8_t {
    kWholeFrames,  // [frames, channels, height, width]
    kByRows,       // patch after patch
    kByBlocks,     // likewise, with the patches of each token together
  };
  Order order = kWholeFrames;
  int64_t patch_size = 0;  // in pixels
  int64_t num_channels = 3;
  int64_t temporal_patch_size = 1;  // the processor's frames in one of the tower's
  LinearSpec embedding;

  [[nodiscard]] int64_t size() const {
    return num_channels * temporal_patch_size * patch_size * patch_size;
  }
};

/// Learnt positions on a square grid.
struct PositionEmbeddingSpec {
  /// How it is fitted to a frame of another size. The last two are bilinear, and say what is lined
  /// up with the frame's.
  enum Interpolation : uint8_t { kNone, kNearest, kBilinearAlignCorners, kBilinear };
  std::string name;
  int64_t grid_size = 0;
  Interpolation interpolation = kNone;
};

struct ProjectorStep {
  enum Kind : uint8_t {
    kNorm,
    kLinear,
    kGelu,
    kMergePatches,  // lays a token's patches side by side
    kMergeFrames,   // likewise for each two frames. A lone one stands beside itself.
  };
  Kind kind = kNorm;
  NormSpec norm;
  LinearSpec linear;
  int64_t out_features = 0;  // of the linear step's result
};

/// A way from the tower to the language model.
struct VisionOutput {
  int64_t layers = 0;  // of the tower that come before it
  std::vector<ProjectorStep> steps;
};

struct VisionSpec {
  int64_t hidden_size = 0;
  PatchSpec patch;
  int64_t spatial_merge_size = 1;  // a token stands for a square of patches with this side
  std::optional<PositionEmbeddingSpec> position_embedding;
  std::optional<Rotary> rotary;  // along rows and columns
  /// Each attends within a frame, or if it has a window, within squares of so many blocks a side.
  std::vector<LayerSpec> layers;
  std::optional<NormSpec> final_norm;
  bool average_pool = false;  // the tower gives each block's mean
  /// The first gives the tokens' embeddings. The next is added after the language model's first
  /// layer, and so on.
  std::vector<VisionOutput> outputs;

  std::vector<int64_t> image_token_ids;     // the tokens that it fills in
  std::vector<int64_t> boundary_token_ids;  // those that go to the same experts as these
  bool bidirectional_images = false;  // in the language model, a picture's tokens see each other
  double tokens_per_second = 0;       // in a clip; with 0, each frame is the next position

  [[nodiscard]] bool merges_frames() const {
    return std::ranges::count(outputs[0].steps, ProjectorStep::kMergeFrames, &ProjectorStep::kind) >
           0;
  }
  /// 0 if no layer has one.
  [[nodiscard]] int64_t window() const {
    int64_t most = 0;
    for (const LayerSpec& layer : layers) most = std::max(most, layer.attention.window.size);
    return most;
  }
};

}  // namespace burnish::nn
