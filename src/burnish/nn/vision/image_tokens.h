#pragma once

#include "burnish/data/batch.h"
#include "burnish/nn/vision/vision_spec.h"

/// Where images sit among the language model's tokens.
namespace burnish::nn {

/// An image's size, in patches.
struct PatchGrid {
  int64_t frames = 0;
  int64_t rows = 0;
  int64_t columns = 0;

  /// Rejects an image that the vision tower cannot encode.
  static PatchGrid of(const VisionSpec& spec, const data::ImageInfo& image);
  [[nodiscard]] int64_t area() const { return rows * columns; }
  [[nodiscard]] int64_t patches() const { return frames * area(); }
  [[nodiscard]] int64_t tokens(const VisionSpec& spec) const;
};

int64_t count_patches(const DecoderSpec& model, std::span<const data::Image> images);

/// The indices of an image's placeholder tokens. Rejects a wrong count.
std::vector<int64_t> image_token_indices(const VisionSpec& spec, const data::Batch& batch,
                                         const data::Image& image);

/// Rejects images that the model cannot read. `location` names their row in the error.
void validate_images(const DecoderSpec& model, const data::Batch& batch,
                     const std::string& location);

/// Matches images and videos, each kind in order, to their placeholder tokens. Sets `first` and
/// `length`, and returns the index of each one's sequence.
std::vector<int64_t> locate_images(const DecoderSpec& model,
                                   std::span<const std::vector<int32_t>> sequences,
                                   std::span<data::ImageInfo> images);

/// Multimodal RoPE (M-RoPE). Text advances all three axes together. An image spans time, rows and
/// columns, and the text after it resumes from the largest of these, so its position falls behind
/// its token index by an offset.
struct MropePositions {
  std::vector<Rotary::Point> points;  // for each token
  int64_t last_offset = 0;

  static MropePositions of(const VisionSpec& spec, const data::Batch& batch);
};

/// Lets each contiguous run of an image's tokens attend to all of itself. `key_of_token` is empty
/// if keys are indexed like tokens.
void make_images_bidirectional(const VisionSpec& spec, const data::Batch& batch,
                               std::span<const int64_t> key_of_token, data::Intervals& visible);

}  // namespace burnish::nn
