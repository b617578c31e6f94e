#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "burnish/core/hash.h"
#include "burnish/ops/runtime/tensor.h"
#include "burnish/store/section_file.h"

/// Images and videos in a document. Their pixels are loaded only when a forward pass needs them.
namespace burnish::data {

/// An image or a video, after the model's processor.
struct ImageInfo {
  // Its placeholder tokens, including any that the processor puts around tiles or frames.
  int64_t first = 0;
  int64_t length = 0;
  int64_t frames = 1;  // or tiles, each of height x width pixels
  int64_t height = 0;
  int64_t width = 0;
  double seconds = 0;  // between video frames; 0 for an image
  uint64_t key = 0;    // a content hash

  [[nodiscard]] int64_t end() const { return first + length; }
};

class ImageStore;

struct Image : ImageInfo {
  std::shared_ptr<const ImageStore> image_store;
  int64_t index = 0;
  std::optional<int32_t> dropout_key;  // set during a forward pass with dropout

  /// An fp32 CPU tensor in the processor's layout.
  [[nodiscard]] Tensor pixels() const;
  /// Appends dropout keys for a range of its patches or tokens. Does nothing without dropout.
  void add_dropout_keys(int64_t from, int64_t count, std::vector<int32_t>& keys) const;
};

/// In token order.
using Images = std::vector<Image>;

/// Leaves `hash` unchanged without images, so a text-only example hashes as its tokens do.
void hash_images(Hash& hash, std::span<const Image> images);

/// The largest length up to `limit` that does not end inside an image.
int64_t truncate_at_image_boundary(std::span<const Image> images, int64_t limit);

/// The images of a set of examples. It stores each image's origin, and loads pixels on demand.
class ImageStore : public std::enable_shared_from_this<ImageStore> {
 public:
  /// Loads an image's pixels from its origin. Must be thread-safe.
  using Loader = std::function<Tensor(std::string_view origin)>;

  ImageStore() = default;
  /// Opens what `save` wrote. `name` identifies the file in errors.
  ImageStore(const store::SectionReader& file, const std::string& name);
  /// Wraps pixels that are already in memory, and computes their keys.
  static Images from_pixels(std::vector<ImageInfo> info, Tensors pixels);

  /// Examples must be added in ascending order. `origin` is opaque, and is passed to the loader.
  void add(int64_t example, const ImageInfo& info, std::string_view origin);
  void set_loader(Loader loader) { loader_ = std::move(loader); }
  void save(store::SectionWriter& file) const;

  [[nodiscard]] int64_t size() const { return records_.size(); }
  [[nodiscard]] Images images_of(int64_t example) const;
  [[nodiscard]] std::string_view origin(int64_t index) const;
  [[nodiscard]] Tensor pixels(int64_t index) const;

 private:
  struct Record {
    int64_t example = 0;
    int64_t origin_end = 0;
    ImageInfo info;
  };

  store::MappedArray<Record> records_;
  store::MappedArray<char> origins_;
  Loader loader_;
};

}  // namespace burnish::data
