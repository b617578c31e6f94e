#pragma once

#include "burnish/data/batch.h"
#include "burnish/nn/vision/vision_spec.h"

/// How pictures lie among the language model's tokens.
namespace burnish::nn {

/// A picture's size, in patches.
struct PatchGrid {
  int64_t frames = 0;
  int64_t rows = 0;
  int64_t columns = 0;

  /// Refuses a picture that the tower cannot take.
  static PatchGrid of(const VisionSpec& spec, const data::ImageInfo& picture);
  [[nodiscard]] int64_t area() const { return rows * columns; }
  [[nodiscard]] int64_t patches() const { return frames * area(); }
  [[nodiscard]] int64_t tokens(const VisionSpec& spec) const;
};

int64_t count_patches(const DecoderSpec& model, std::span<const data::Image> pictures);

/// The tokens that a picture fills in. Refuses a wrong number of them.
std::vector<int64_t> image_token_indices(const VisionSpec& spec, const data::Batch& batch,
                                         const data::Image& picture);

/// Refuses pictures that the model cannot read. `place` names their row.
void validate_images(const DecoderSpec& model, const data::Batch& batch, const std::string& place);

/// Finds the tokens of some images and clips, which come each in the order of their placeholders.
/// Sets `first` and `length`, and gives the row of each.
std::vector<int64_t> locate_images(const DecoderSpec& model,
                                   std::span<const std::vector<int32_t>> rows,
                                   std::span<data::ImageInfo> pictures);

/// Multimodal RoPE. Text moves along all three axes at once. A picture spreads over time, rows and
/// columns, and text goes on after the furthest of these, so it lags behind its place in the row.
struct MropePositions {
  std::vector<Rotary::Point> points;  // for each token
  int64_t last_offset = 0;

  static MropePositions of(const VisionSpec& spec, const data::Batch& batch);
};

/// Lets each run of a picture's tokens see all of itself. `key_of_token` is empty if the keys are
/// the tokens.
void make_images_bidirectional(const VisionSpec& spec, const data::Batch& batch,
                               std::span<const int64_t> key_of_token, data::Intervals& visible);

}  // namespace burnish::nn
