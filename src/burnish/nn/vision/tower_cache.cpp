#include "burnish/nn/vision/tower_cache.h"

#include <fstream>
#include <random>

#include "burnish/core/error.h"

namespace burnish::nn {

store::Path VisionTowerCache::path_of(uint64_t key) const {
  return folder_ / formatted("{:016x}", key);
}

void VisionTowerCache::flush() {
  for (const auto& [key, download] : std::exchange(pending_, {})) {
    const Tensor rows = download.get();
    const store::Path partial =
        formatted("{}.{:08x}", path_of(key).string(), std::random_device()());
    std::ofstream file(partial, std::ios::binary);
    file.write(static_cast<const char*>(rows.const_data_ptr()),
               static_cast<std::streamsize>(rows.nbytes()));
    file.close();
    std::error_code error;
    if (file) std::filesystem::rename(partial, path_of(key), error);
    if (file && !error) continue;
    std::filesystem::remove(partial, error);
    bytes_left_ = 0;
  }
}

bool VisionTowerCache::contains(uint64_t key) {
  flush();
  std::error_code ignored;
  return std::filesystem::exists(path_of(key), ignored);
}

Tensor VisionTowerCache::find(uint64_t key, at::IntArrayRef shape,
                              const at::TensorOptions& options) {
  flush();
  std::ifstream file(path_of(key), std::ios::binary);
  if (!file) return {};
  Tensor host = ops::empty(shape, options.dtype());
  file.read(static_cast<char*>(host.data_ptr()), static_cast<std::streamsize>(host.nbytes()));
  if (!file || file.peek() != std::ifstream::traits_type::eof()) return {};
  if (options.device().is_cpu()) return host;
  return ops::upload(host.const_data_ptr(), host.numel(), host.scalar_type(), options.device())
      .view(shape);
}

void VisionTowerCache::insert(uint64_t key, const Tensor& rows) {
  bytes_left_ -= static_cast<int64_t>(rows.nbytes());
  if (bytes_left_ >= 0) pending_.emplace_back(key, ops::AsyncHostCopy(rows));
}

}  // namespace burnish::nn
