#include "burnish/nn/vision/patches.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/bucketize.h>

#include <cmath>

#include "burnish/core/error.h"

namespace burnish::nn {
namespace {

/// Makes the patches added since the last call attend to each other only.
void close_interval(data::Intervals& intervals, int64_t size) {
  intervals.first.resize(size, static_cast<int32_t>(intervals.end.size()));
  intervals.end.resize(size, static_cast<int32_t>(size));
}

}  // namespace

Tensor patchify(const VisionSpec& spec, const PatchGrid& grid, const Tensor& pixels) {
  const PatchSpec& patch = spec.patch;
  const int64_t block = spec.spatial_merge_size;
  const int64_t side = patch.patch_size;
  const bool fits = patch.order == PatchSpec::kWholeFrames
                        ? pixels.dim() == 4 && pixels.size(0) == grid.frames &&
                              pixels.size(1) == patch.num_channels &&
                              pixels.size(2) / side == grid.rows &&
                              pixels.size(3) / side == grid.columns
                        : pixels.dim() > 1 && pixels.size(0) == grid.patches() &&
                              pixels.numel() == grid.patches() * patch.size();
  require(fits && pixels.is_floating_point(),
          "The processor returned {} pixel values of shape {}, but the model expects floats, in {} "
          "patches of {} values. Use the model's own processor.",
          c10::toString(pixels.scalar_type()), format_shape(pixels.sizes()), grid.patches(),
          patch.size());
  Tensor ordered = pixels;
  if (patch.order == PatchSpec::kByRows) {
    ordered =
        pixels.reshape({-1, block, grid.columns / block, block, patch.size()}).transpose(1, 2);
  } else if (patch.order == PatchSpec::kWholeFrames) {
    ordered = pixels.narrow(2, 0, grid.rows * side)
                  .narrow(3, 0, grid.columns * side)
                  .unflatten(3, {-1, block, side})
                  .unflatten(2, {-1, block, side})
                  .permute({0, 2, 5, 3, 6, 1, 4, 7});
  }
  return ordered.reshape({grid.patches(), patch.size()});
}

void PatchLayout::add(const PatchGrid& grid) {
  const int64_t first = size();
  const int64_t rows = grid.rows / spec_.spatial_merge_size;
  const int64_t columns = grid.columns / spec_.spatial_merge_size;
  const int64_t side = spec_.window() > 0 ? spec_.window() : std::max(rows, columns);
  for (int64_t frame = 0; frame < grid.frames; ++frame) {
    const int64_t start = size();
    for (int64_t top = 0; top < rows; top += side) {
      for (int64_t left = 0; left < columns; left += side) {
        const int64_t width = std::min(side, columns - left);
        for (int64_t i = 0; i < std::min(side, rows - top) * width; ++i)
          add_block(grid, start, top + i / width, left + i % width);
        close_interval(windows, size());
      }
    }
    close_interval(frames, size());
  }
  if (spec_.position_embedding) add_positions(grid, first);
}

void PatchLayout::add_block(const PatchGrid& grid, int64_t frame_start, int64_t row,
                            int64_t column) {
  const int64_t block = spec_.spatial_merge_size;
  for (int64_t i = 0; i < block * block; ++i) {
    sources.push_back(frame_start + (row * grid.columns + column * block) * block + i);
    points.push_back({row * block + i / block, column * block + i % block, 0});
  }
}

PatchLayout::Samples PatchLayout::interpolate(int64_t size) const {
  const auto [name, side, interpolation] = spec_.position_embedding.value();
  Samples samples;
  if (interpolation == PositionEmbeddingSpec::kNearest) {
    // Repeats transformers' fp32 arithmetic, whose rounding shifts some patches by one index.
    const double step = 1 / static_cast<double>(side);
    const Tensor found =
        at::bucketize(at::arange(size, at::kFloat) * (1 / static_cast<float>(size)),
                      at::arange(step, 1.0, step, at::kFloat), false, true);
    for (const int64_t index : std::span(found.const_data_ptr<int64_t>(), size))
      samples.push_back({{std::min(index, side - 1)}});
    return samples;
  }
  for (int64_t i = 0; i < size; ++i) {
    const auto position = static_cast<double>(i);
    const double at =
        interpolation == PositionEmbeddingSpec::kBilinear
            ? (position + 0.5) * static_cast<double>(side) / static_cast<double>(size) - 0.5
            : position * static_cast<double>(side - 1) /
                  std::max(static_cast<double>(size) - 1, 1.0);
    const auto below = static_cast<int64_t>(std::floor(at));
    const auto fraction = static_cast<float>(at - std::floor(at));
    samples.push_back(interpolation == PositionEmbeddingSpec::kNone
                          ? std::vector<Sample>{{i}}
                          : std::vector<Sample>{{std::max<int64_t>(below, 0), 1 - fraction},
                                                {std::min(below + 1, side - 1), fraction}});
  }
  return samples;
}

void PatchLayout::add_positions(const PatchGrid& grid, int64_t first) {
  const Samples rows = interpolate(grid.rows);
  const Samples columns = interpolate(grid.columns);
  for (const Rotary::Point& point : std::span(points).subspan(first)) {
    for (const Sample& row : rows[point[0]]) {
      for (const Sample& column : columns[point[1]]) {
        position_rows.push_back(row.index * spec_.position_embedding.value().grid_size +
                                column.index);
        position_weights.push_back(row.weight * column.weight);
      }
    }
  }
}

}  // namespace burnish::nn
