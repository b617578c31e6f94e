#include "burnish/train/image_prefetcher.h"

namespace burnish::train {

ImagePrefetcher::ImagePrefetcher(const nn::Decoder& model, const TrainOptions& options,
                                 bool come_again) {
  namespace fs = std::filesystem;
  // The rest is left for checkpoints.
  constexpr uintmax_t kShareOfDisk = 4;
  const nn::VisionModel* vision = model.vision();
  std::optional<nn::VisionTowerCache> cache;
  if (vision != nullptr && vision->tower_parameters().frozen && come_again &&
      options.cache_vision_outputs) {
    const store::Path folder = options.output_dir / ".vision-outputs";
    const comm::Group& world = model.mesh().world;
    std::error_code error;
    world.run_on_rank_zero("making a folder for the tower's outputs", [&] {
      fs::remove_all(folder, error);
      require(!error, "{} is left from another run, and cannot be removed: {}. Remove it.",
              folder.string(), error.message());
      fs::create_directories(folder_ = folder, error);
    });
    const uintmax_t free = fs::space(folder, error).available;
    if (!error) cache.emplace(folder, static_cast<int64_t>(free / kShareOfDisk) / world.size());
  }
  session_.emplace(vision, std::move(cache));
}

ImagePrefetcher::~ImagePrefetcher() {
  session_.reset();
  std::error_code ignored;
  if (!folder_.empty()) std::filesystem::remove_all(folder_, ignored);
}

}  // namespace burnish::train
