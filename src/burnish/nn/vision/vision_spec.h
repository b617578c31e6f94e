#pragma once

#include <algorithm>

#include "burnish/nn/spec.h"

/// A declarative description of a vision tower and its projector.
namespace burnish::nn {

struct PatchSpec {
  /// The layout of the processor's pixel values.
  enum Order : uint8_t {
    kWholeFrames,  // [frames, channels, height, width]
    kByRows,       // flattened patches, row by row
    kByBlocks,     // flattened patches, grouped by merge block
  };
  Order order = kWholeFrames;
  int64_t patch_size = 0;  // in pixels
  int64_t num_channels = 3;
  int64_t temporal_patch_size = 1;  // the processor's frames per frame of the tower
  LinearSpec embedding;

  [[nodiscard]] int64_t size() const {
    return num_channels * temporal_patch_size * patch_size * patch_size;
  }
};

/// Learned position embeddings on a square grid.
struct PositionEmbeddingSpec {
  /// How they are resized for a frame of another size.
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
    kMergePatches,  // concatenates the patches of a merge block
    kMergeFrames,   // concatenates each pair of frames; a single frame is repeated
  };
  Kind kind = kNorm;
  NormSpec norm;
  LinearSpec linear;
  int64_t out_features = 0;  // for kLinear
};

/// A path from the vision tower to the language model.
struct VisionOutput {
  int64_t layers = 0;  // the tower's layers that run before it
  std::vector<ProjectorStep> steps;
};

struct VisionSpec {
  int64_t hidden_size = 0;
  PatchSpec patch;
  int64_t spatial_merge_size = 1;  // one token covers a square block of patches with this side
  std::optional<PositionEmbeddingSpec> position_embedding;
  std::optional<Rotary> rotary;  // 2D, over rows and columns
  /// Each layer attends within a frame or, with a window, within squares of that many merge blocks
  /// a side.
  std::vector<LayerSpec> layers;
  std::optional<NormSpec> final_norm;
  bool average_pool = false;  // the tower returns each merge block's mean
  /// The first gives the image tokens' embeddings. The others are DeepStack features, added after
  /// the language model's first layer, its second, and so on.
  std::vector<VisionOutput> outputs;

  std::vector<int64_t> image_token_ids;  // placeholders: the image token, then any video token
  std::vector<int64_t>
      boundary_token_ids;             // start and end markers, routed to the image experts too
  bool bidirectional_images = false;  // in the language model, an image's tokens see each other
  double tokens_per_second = 0;       // M-RoPE's time scale in a video; 0: one position per frame

  [[nodiscard]] bool merges_frames() const {
    return std::ranges::count(outputs[0].steps, ProjectorStep::kMergeFrames, &ProjectorStep::kind) >
           0;
  }
  /// The largest attention window, or 0 if no layer has one.
  [[nodiscard]] int64_t window() const {
    int64_t largest = 0;
    for (const LayerSpec& layer : layers) largest = std::max(largest, layer.attention.window.size);
    return largest;
  }
};

}  // namespace burnish::nn
