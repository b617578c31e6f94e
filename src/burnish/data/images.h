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

/// Images and clips among a document's tokens. Their pixels are made only when a pass needs them.
namespace burnish::data {

/// An image or a clip, as the model's processor gives it.
struct ImageInfo {
  // The tokens that stand for it, with any that the processor puts around its tiles or frames.
  int64_t first = 0;
  int64_t length = 0;
  int64_t frames = 1;  // or tiles, each of this size in pixels
  int64_t height = 0;
  int64_t width = 0;
  double seconds = 0;  // from one of a clip's frames to the next; 0 in an image
  uint64_t key = 0;    // equal only where the pixels are

  [[nodiscard]] int64_t end() const { return first + length; }
};

class ImageStore;

struct Image : ImageInfo {
  std::shared_ptr<const ImageStore> image_store;
  int64_t index = 0;
  std::optional<int32_t> dropout_key;  // set within a pass whose dropout is on

  /// Host floats, in the processor's layout.
  [[nodiscard]] Tensor pixels() const;
  /// Appends the dropout keys of some of its patches or tokens, if it has any.
  void add_dropout_keys(int64_t from, int64_t count, std::vector<int32_t>& keys) const;
};

/// In the order of their tokens.
using Images = std::vector<Image>;

/// Adds nothing for none, so that text alone hashes as its tokens do.
void hash_images(Hash& hash, std::span<const Image> pictures);

/// The most tokens up to `limit` that cut through no picture.
int64_t truncate_at_image_boundary(std::span<const Image> pictures, int64_t limit);

/// The pictures of some numbered examples.
class ImageStore : public std::enable_shared_from_this<ImageStore> {
 public:
  /// Makes a picture's pixels from its origin. Several threads may call it at once.
  using Loader = std::function<Tensor(std::string_view origin)>;

  ImageStore() = default;
  /// From what `save` wrote. `name` is the file's.
  ImageStore(const store::SectionReader& file, const std::string& name);
  /// Pictures whose pixels are at hand. They get their keys here.
  static Images from_pixels(std::vector<ImageInfo> facts, Tensors pixels);

  /// Examples come in rising order. `origin` is whatever the reader needs.
  void add(int64_t example, const ImageInfo& facts, std::string_view origin);
  void set_loader(Loader reader) { loader_ = std::move(reader); }
  void save(store::SectionWriter& file) const;

  [[nodiscard]] int64_t size() const { return records_.size(); }
  [[nodiscard]] Images images_of(int64_t example) const;
  [[nodiscard]] std::string_view origin(int64_t number) const;
  [[nodiscard]] Tensor pixels(int64_t number) const;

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
