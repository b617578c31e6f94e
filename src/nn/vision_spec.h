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
  int64_t side = 0;  // in pixels
  int64_t channels = 3;
  int64_t depth = 1;  // the processor's frames in one of the tower's
  LinearSpec embedding;

  [[nodiscard]] int64_t size() const { return channels * depth * side * side; }
};

/// Learnt positions on a square grid.
struct PositionTable {
  /// How it is fitted to a frame of another size. The last two are bilinear, and say what is lined
  /// up with the frame's.
  enum Fit : uint8_t { kNever, kNearest, kCornerPatches, kEdges };
  std::string name;
  int64_t side = 0;
  Fit fit = kNever;
};

struct ProjectorStep {
  enum Kind : uint8_t {
    kNorm,
    kLinear,
    kGelu,
    kJoinBlocks,  // lays a token's patches side by side
    kJoinFrames,  // likewise for each two frames. A lone one stands beside itself.
  };
  Kind kind = kNorm;
  NormSpec norm;
  LinearSpec linear;
  int64_t width = 0;  // of the linear step's result
};

/// A way from the tower to the language model.
struct Tap {
  int64_t layers = 0;  // of the tower that come before it
  std::vector<ProjectorStep> steps;
};

struct VisionSpec {
  int64_t width = 0;
  PatchSpec patch;
  int64_t block = 1;  // a token stands for a square of patches with this side
  std::optional<PositionTable> table;
  std::optional<Rotary> rotary;  // along rows and columns
  /// Each attends within a frame, or if it has a window, within squares of so many blocks a side.
  std::vector<LayerSpec> layers;
  std::optional<NormSpec> final_norm;
  bool pools = false;  // the tower gives each block's mean
  /// The first gives the tokens' embeddings. The next is added after the language model's first
  /// layer, and so on.
  std::vector<Tap> taps;

  std::vector<int64_t> placeholders;  // the tokens that it fills in
  std::vector<int64_t> brackets;      // those that go to the same experts as these
  bool seen_whole = false;            // in the language model, a picture's tokens see each other
  double positions_a_second = 0;      // in a clip; with 0, each frame is the next position

  [[nodiscard]] bool joins_frames() const {
    return std::ranges::count(taps[0].steps, ProjectorStep::kJoinFrames, &ProjectorStep::kind) > 0;
  }
  /// 0 if no layer has one.
  [[nodiscard]] int64_t window() const {
    int64_t most = 0;
    for (const LayerSpec& layer : layers) most = std::max(most, layer.attention.reach.window);
    return most;
  }
};

}  // namespace burnish::nn
