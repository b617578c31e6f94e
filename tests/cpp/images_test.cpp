#include <gtest/gtest.h>

#include <atomic>
#include <numeric>
#include <random>

#include "burnish/core/error.h"
#include "burnish/data/pixel_prefetcher.h"
#include "burnish/nn/vision/patches.h"

namespace burnish {
namespace {

TEST(PixelPrefetcher, LoadsEachImageOnceAndRethrowsOnTake) {
  constexpr int64_t kCount = 40;
  constexpr int64_t kBroken = 7;
  std::atomic<int64_t> loads = 0;
  const auto image_store = std::make_shared<data::ImageStore>();
  // Large enough that only a few fit in the lookahead.
  for (int64_t i = 0; i < kCount; ++i) {
    image_store->add(0, {.height = 2048, .width = 2048, .key = static_cast<uint64_t>(i)},
                     std::to_string(i));
  }
  image_store->set_loader([&](std::string_view origin) {
    ++loads;
    require(origin != std::to_string(kBroken), "broken");
    return ops::empty({1}, at::kFloat).fill_(std::stod(std::string(origin)));
  });
  {
    data::PixelPrefetcher prefetcher(3);
    for (int round = 0; round < 2; ++round) {
      for (const data::Image& image : image_store->images_of(0)) prefetcher.prefetch(image);
    }
    for (const data::Image& image : image_store->images_of(0)) {
      EXPECT_LE(loads, image.index + 3);
      if (image.index == kBroken) {
        EXPECT_THROW(static_cast<void>(prefetcher.take(image)), InputError);
      } else {
        EXPECT_EQ(prefetcher.take(image).item<int64_t>(), image.index);
      }
    }
  }
  EXPECT_EQ(loads, kCount);
}

TEST(PatchLayout, PatchesAttendOnlyWithinTheirWindowAndFrame) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  const auto up_to = [&](int64_t max) { return 1 + static_cast<int64_t>(random() % max); };
  for (int repeat = 0; repeat < 50; ++repeat) {
    const nn::VisionSpec spec{.spatial_merge_size = up_to(3),
                              .layers = {{.attention = {.window = {up_to(3)}}}}};
    nn::PatchLayout layout(spec);
    std::vector<int64_t> frame_of;
    for (int64_t image = 0; image < 2; ++image) {
      const nn::PatchGrid grid{up_to(2), spec.spatial_merge_size * up_to(4),
                               spec.spatial_merge_size * up_to(4)};
      layout.add(grid);
      for (int64_t i = 0; i < grid.patches(); ++i) frame_of.push_back(2 * image + i / grid.area());
    }
    std::vector<int64_t> all(frame_of.size());
    std::iota(all.begin(), all.end(), 0);
    ASSERT_TRUE(std::ranges::is_permutation(layout.sources, all));
    const auto window_of = [&](int64_t patch) {
      const int64_t side = spec.window() * spec.spatial_merge_size;
      return std::tuple(frame_of[layout.sources[patch]], layout.points[patch][0] / side,
                        layout.points[patch][1] / side);
    };
    for (const int64_t key : all) {
      for (const int64_t query : all) {
        const auto sees = [&](const data::Intervals& visible) {
          return query >= visible.first[key] && query < visible.end[key];
        };
        ASSERT_EQ(sees(layout.windows), window_of(key) == window_of(query));
        ASSERT_EQ(sees(layout.frames),
                  std::get<0>(window_of(key)) == std::get<0>(window_of(query)));
      }
    }
  }
}

}  // namespace
}  // namespace burnish
