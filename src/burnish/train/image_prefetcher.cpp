#include "burnish/train/image_prefetcher.h"

namespace burnish::train {
namespace {

const LocalOption<bool> kCacheVisionOutputs("cache_vision_outputs", true, OnResume::kIgnore);

}  // namespace

ImagePrefetcher::ImagePrefetcher(const nn::Backbone& model, const TrainOptions& options,
                                 bool images_repeat) {
  namespace fs = std::filesystem;
  // The cache takes at most a quarter of the free space, and leaves the rest for checkpoints.
  constexpr uintmax_t kDiskDivisor = 4;
  const nn::VisionModel* vision = model.vision();
  std::optional<nn::VisionTowerCache> cache;
  if (vision != nullptr && vision->tower_parameters().frozen && images_repeat &&
      kCacheVisionOutputs(options)) {
    const store::Path folder = options.output_dir / ".vision-outputs";
    const comm::Group& world = model.mesh().world;
    std::error_code error;
    world.run_on_rank_zero("creating the vision tower's cache", [&] {
      fs::remove_all(folder, error);
      require(!error, "{} is left from another run, and cannot be removed: {}. Remove it.",
              folder.string(), error.message());
      fs::create_directories(folder_ = folder, error);
    });
    const uintmax_t free = fs::space(folder, error).available;
    if (!error) cache.emplace(folder, static_cast<int64_t>(free / kDiskDivisor) / world.size());
  }
  prefetch_.emplace(vision, std::move(cache));
}

ImagePrefetcher::~ImagePrefetcher() {
  prefetch_.reset();
  std::error_code ignored;
  if (!folder_.empty()) std::filesystem::remove_all(folder_, ignored);
}

}  // namespace burnish::train
