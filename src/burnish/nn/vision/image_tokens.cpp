#include "burnish/nn/vision/image_tokens.h"

#include "burnish/core/error.h"

namespace burnish::nn {
namespace {

constexpr std::string_view kOwnProcessor = "Use the model's own processor, with its patch size.";

bool is_placeholder(const VisionSpec& spec, int64_t token) {
  return std::ranges::count(spec.image_token_ids, token) > 0;
}

/// Adjacent tokens of one picture: whole frames, of so many rows and columns of tokens.
struct Strip {
  int64_t first = 0;
  int64_t count = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  float frame_step = 1;
};

std::vector<Strip> strips_of(const VisionSpec& spec, const data::Batch& batch) {
  std::vector<Strip> strips;
  for (const data::Image& picture : batch.images) {
    const PatchGrid grid = PatchGrid::of(spec, picture);
    const float step = spec.tokens_per_second > 0 ? static_cast<float>(spec.tokens_per_second) *
                                                        static_cast<float>(picture.seconds)
                                                  : 1;
    int64_t next = -1;
    for (const int64_t slot : image_token_indices(spec, batch, picture)) {
      if (slot != next)
        strips.push_back({slot, 0, grid.rows / spec.spatial_merge_size,
                          grid.columns / spec.spatial_merge_size, step});
      ++strips.back().count;
      next = slot + 1;
    }
  }
  return strips;
}

}  // namespace

PatchGrid PatchGrid::of(const VisionSpec& spec, const data::ImageInfo& picture) {
  constexpr int64_t kMost = int64_t{1} << 16;
  const PatchGrid grid{picture.frames, picture.height / spec.patch.patch_size,
                       picture.width / spec.patch.patch_size};
  const auto [least, most] = std::minmax({grid.frames, grid.rows, grid.columns});
  require(least > 0 && most <= kMost && grid.rows % spec.spatial_merge_size == 0 &&
              grid.columns % spec.spatial_merge_size == 0,
          "A picture of {} x {} pixels does not divide into the model's squares of {}. {}",
          picture.width, picture.height, spec.patch.patch_size * spec.spatial_merge_size,
          kOwnProcessor);
  const int64_t side = spec.position_embedding && spec.position_embedding->interpolation ==
                                                      PositionEmbeddingSpec::kNone
                           ? spec.position_embedding->grid_size
                           : 0;
  require(side == 0 || (grid.rows == side && grid.columns == side),
          "A picture has {} x {} pixels, but the model reads only squares of {}. {}", picture.width,
          picture.height, side * spec.patch.patch_size, kOwnProcessor);
  require(!spec.merges_frames() || grid.frames == 1 || grid.frames % 2 == 0,
          "A clip has {} frames, but the model takes them in pairs. Add or remove one.",
          grid.frames);
  return grid;
}

int64_t PatchGrid::tokens(const VisionSpec& spec) const {
  return (spec.merges_frames() ? (frames + 1) / 2 : frames) * area() /
         (spec.spatial_merge_size * spec.spatial_merge_size);
}

int64_t count_patches(const DecoderSpec& model, std::span<const data::Image> pictures) {
  int64_t count = 0;
  for (const data::Image& picture : pictures)
    count += PatchGrid::of(*model.vision, picture).patches();
  return count;
}

std::vector<int64_t> image_token_indices(const VisionSpec& spec, const data::Batch& batch,
                                         const data::Image& picture) {
  std::vector<int64_t> slots;
  for (int64_t token = std::max<int64_t>(picture.first, 0);
       token < std::min(picture.end(), batch.size()); ++token) {
    if (is_placeholder(spec, batch.tokens[token])) slots.push_back(token);
  }
  const int64_t wanted = PatchGrid::of(spec, picture).tokens(spec);
  require(std::ssize(slots) == wanted,
          "A picture has {} of the model's image tokens, but its pixels make {}. {}", slots.size(),
          wanted, kOwnProcessor);
  return slots;
}

void validate_images(const DecoderSpec& model, const data::Batch& batch, const std::string& place) {
  if (batch.images.empty()) return;
  require(model.vision != nullptr,
          "{} has a picture, but the model reads only text. Use a vision-language model.", place);
  try {
    for (const Strip& strip : strips_of(*model.vision, batch)) {
      require(strip.count % (strip.rows * strip.columns) == 0,
              "Text stands in the middle of a frame's tokens. {}", kOwnProcessor);
    }
  } catch (const InputError& error) {
    reject("{}: {}", place, error.what());
  }
}

std::vector<int64_t> locate_images(const DecoderSpec& model,
                                   std::span<const std::vector<int32_t>> rows,
                                   std::span<data::ImageInfo> pictures) {
  if (model.vision == nullptr) {
    require(pictures.empty(), "The model reads only text. Leave out the pictures.");
    return {};
  }
  const VisionSpec& spec = *model.vision;
  std::vector<int64_t> row_of(pictures.size(), -1);
  std::array<size_t, 2> next{};  // among images, and among clips
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    const std::vector<int32_t>& tokens = rows[row];
    for (int64_t at = 0; at < std::ssize(tokens); ++at) {
      if (!is_placeholder(spec, tokens[at])) continue;
      const bool is_clip = tokens[at] != spec.image_token_ids[0];
      size_t& index = next.at(is_clip ? 1 : 0);
      while (index < pictures.size() && (pictures[index].seconds > 0) != is_clip) ++index;
      require(index < pictures.size(),
              "Prompt {} has more image tokens than there are pixels for. Pass all that the "
              "processor gave.",
              row + 1);
      data::ImageInfo& picture = pictures[index];
      row_of[index++] = row;
      picture.first = at;
      for (int64_t left = PatchGrid::of(spec, picture).tokens(spec); at < std::ssize(tokens);
           ++at) {
        if (is_placeholder(spec, tokens[at]) && --left == 0) break;
      }
      picture.length = at + 1 - picture.first;
    }
  }
  require(std::ranges::count(row_of, -1) == 0,
          "There are more pictures than the prompts have image tokens for. Give the processor the "
          "prompts and the pictures together.");
  return row_of;
}

MropePositions MropePositions::of(const VisionSpec& spec, const data::Batch& batch) {
  const std::vector<Strip> strips = strips_of(spec, batch);
  MropePositions places;
  int64_t& lag = places.last_offset;
  auto strip = strips.begin();
  for (int64_t token = 0; token < batch.size(); token = std::ssize(places.points)) {
    if (batch.positions[token] == 0) lag = 0;
    const int64_t start = batch.positions[token] - lag;
    if (strip == strips.end() || strip->first != token) {
      places.points.push_back({start, start, start});
      continue;
    }
    for (int64_t i = 0; i < strip->count; ++i) {
      const int64_t frame = i / (strip->rows * strip->columns);
      // In fp32, whose rounding decides where a frame falls.
      const auto time = static_cast<int64_t>(static_cast<float>(frame) * strip->frame_step);
      places.points.push_back(
          {start + time, start + i / strip->columns % strip->rows, start + i % strip->columns});
    }
    lag += strip->count - (std::ranges::max(places.points.back()) + 1 - start);
    ++strip;
  }
  return places;
}

void make_images_bidirectional(const VisionSpec& spec, const data::Batch& batch,
                               std::span<const int64_t> key_of_token, data::Intervals& visible) {
  for (const Strip& strip : strips_of(spec, batch)) {
    for (int64_t token = strip.first; token < strip.first + strip.count; ++token) {
      visible.first[key_of_token.empty() ? token : key_of_token[token]] =
          static_cast<int32_t>(strip.first);
    }
  }
}

}  // namespace burnish::nn
