#include <gtest/gtest.h>

#include <atomic>
#include <numeric>
#include <random>

#include "burnish/core/error.h"
#include "burnish/data/pixel_prefetcher.h"
#include "burnish/nn/vision/patches.h"

namespace burnish {
namespace {

TEST(PixelPrefetcher, MakesEachPictureOnceAndKeepsAFailureForItsTaker) {
  constexpr int64_t kCount = 40;
  constexpr int64_t kBroken = 7;
  std::atomic<int64_t> made = 0;
  const auto gallery = std::make_shared<data::ImageStore>();
  // So large that only a few may be made ahead.
  for (int64_t i = 0; i < kCount; ++i) {
    gallery->add(0, {.height = 2048, .width = 2048, .key = static_cast<uint64_t>(i)},
                 std::to_string(i));
  }
  gallery->set_loader([&](std::string_view origin) {
    ++made;
    require(origin != std::to_string(kBroken), "broken");
    return ops::empty({1}, at::kFloat).fill_(std::stod(std::string(origin)));
  });
  {
    data::PixelPrefetcher queue(3);
    for (int round = 0; round < 2; ++round) {
      for (const data::Image& picture : gallery->images_of(0)) queue.prefetch(picture);
    }
    for (const data::Image& picture : gallery->images_of(0)) {
      EXPECT_LE(made, picture.index + 3);
      if (picture.index == kBroken) {
        EXPECT_THROW(static_cast<void>(queue.take(picture)), InputError);
      } else {
        EXPECT_EQ(queue.take(picture).item<int64_t>(), picture.index);
      }
    }
  }
  EXPECT_EQ(made, kCount);
}

TEST(PatchLayout, PatchesSeeEachOtherJustWithinTheirWindowAndFrame) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  const auto up_to = [&](int64_t most) { return 1 + static_cast<int64_t>(random() % most); };
  for (int trial = 0; trial < 50; ++trial) {
    const nn::VisionSpec spec{.spatial_merge_size = up_to(3),
                              .layers = {{.attention = {.window = {up_to(3)}}}}};
    nn::PatchLayout layout(spec);
    std::vector<int64_t> frame_of;
    for (int64_t picture = 0; picture < 2; ++picture) {
      const nn::PatchGrid grid{up_to(2), spec.spatial_merge_size * up_to(4),
                               spec.spatial_merge_size * up_to(4)};
      layout.add(grid);
      for (int64_t i = 0; i < grid.patches(); ++i)
        frame_of.push_back(2 * picture + i / grid.area());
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
