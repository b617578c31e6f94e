#include "burnish/data/images.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "burnish/core/error.h"

namespace burnish::data {

Tensor Image::pixels() const { return image_store->pixels(index); }

void Image::add_dropout_keys(int64_t from, int64_t count, std::vector<int32_t>& keys) const {
  for (int64_t i = from; dropout_key && i < from + count; ++i)
    keys.push_back(static_cast<int32_t>(Hash().add(*dropout_key).add(i).value32()));
}

void hash_images(Hash& hash, std::span<const Image> images) {
  for (const Image& image : images) {
    hash.add(image.key).add(image.first).add(image.frames).add(image.height);
    hash.add(image.width).add(std::bit_cast<uint64_t>(image.seconds));
  }
}

int64_t truncate_at_image_boundary(std::span<const Image> images, int64_t limit) {
  const auto overflowing =
      std::ranges::find_if(images, [&](const Image& image) { return image.end() > limit; });
  return overflowing != images.end() ? std::min(limit, overflowing->first) : limit;
}

ImageStore::ImageStore(const store::SectionReader& file, const std::string& name)
    : records_(file.array<Record>("pictures")), origins_(file.array<char>("picture_origins")) {
  const auto is_size = [](int64_t size) { return size > 0 && std::in_range<int32_t>(size); };
  Record previous;
  for (const Record& record : records_) {
    const ImageInfo& info = record.info;
    require((info.first == 0 || is_size(info.first)) &&
                std::ranges::all_of(std::array{info.length, info.frames, info.height, info.width},
                                    is_size),
            "{} is corrupt: an image has an invalid size. Delete the file.", name);
    require(record.example >= previous.example && record.origin_end >= previous.origin_end &&
                record.origin_end <= origins_.size(),
            "{} is corrupt: its images are out of order. Delete the file.", name);
    previous = record;
  }
}

Images ImageStore::from_pixels(std::vector<ImageInfo> info, Tensors pixels) {
  expect(info.size() == pixels.size(), "ImageStore: got {} images but {} tensors", info.size(),
         pixels.size());
  const auto image_store = std::make_shared<ImageStore>();
  for (size_t i = 0; i < info.size(); ++i) {
    pixels[i] = pixels[i].detach().to(at::kCPU, at::kFloat).contiguous();
    info[i].key = Hash()
                      .add(info[i].height)
                      .add(info[i].width)
                      .add_bytes(pixels[i].const_data_ptr(), pixels[i].nbytes())
                      .value();
    image_store->add(0, info[i], std::to_string(i));
  }
  image_store->set_loader([all = std::move(pixels)](std::string_view origin) {
    return all.at(std::stoul(std::string(origin)));
  });
  return image_store->images_of(0);
}

void ImageStore::add(int64_t example, const ImageInfo& info, std::string_view origin) {
  expect(records_.empty() || records_.end()[-1].example <= example,
         "ImageStore: example {} was added out of order", example);
  origins_.grow_to(origins_.size() + std::ssize(origin));
  std::ranges::copy(origin, origins_.end() - origin.size());
  records_.push_back({example, origins_.size(), info});
  if (records_.size() % 64 == 0) origins_.buffer().release();
}

void ImageStore::save(store::SectionWriter& file) const {
  constexpr size_t kChunkBytes = size_t{16} << 20;
  file.add("pictures", records_);
  for (auto rest = std::as_bytes(std::span(origins_)); !rest.empty();) {
    const size_t count = std::min(rest.size(), kChunkBytes);
    file.append("picture_origins", rest.first(count));
    origins_.buffer().release();
    rest = rest.subspan(count);
  }
}

Images ImageStore::images_of(int64_t example) const {
  Images found;
  for (const Record& record : std::ranges::equal_range(records_, example, {}, &Record::example))
    found.push_back({record.info, shared_from_this(), &record - records_.begin()});
  return found;
}

std::string_view ImageStore::origin(int64_t index) const {
  const int64_t end = records_.at(index).origin_end;
  return {origins_.begin() + (index > 0 ? records_[index - 1].origin_end : 0),
          origins_.begin() + end};
}

Tensor ImageStore::pixels(int64_t index) const {
  expect(static_cast<bool>(loader_), "ImageStore: no loader is set");
  const Tensor loaded = loader_(origin(index));
  origins_.buffer().release();
  return loaded;
}

}  // namespace burnish::data
