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

void hash_images(Hash& hash, std::span<const Image> pictures) {
  for (const Image& picture : pictures) {
    hash.add(picture.key).add(picture.first).add(picture.frames).add(picture.height);
    hash.add(picture.width).add(std::bit_cast<uint64_t>(picture.seconds));
  }
}

int64_t truncate_at_image_boundary(std::span<const Image> pictures, int64_t limit) {
  const auto cut =
      std::ranges::find_if(pictures, [&](const Image& picture) { return picture.end() > limit; });
  return cut != pictures.end() ? std::min(limit, cut->first) : limit;
}

ImageStore::ImageStore(const store::SectionReader& file, const std::string& name)
    : records_(file.array<Record>("pictures")), origins_(file.array<char>("picture_origins")) {
  const auto is_size = [](int64_t size) { return size > 0 && std::in_range<int32_t>(size); };
  Record before;
  for (const Record& record : records_) {
    const ImageInfo& facts = record.info;
    require((facts.first == 0 || is_size(facts.first)) &&
                std::ranges::all_of(
                    std::array{facts.length, facts.frames, facts.height, facts.width}, is_size),
            "{} is damaged: a picture has an impossible size. Remove it.", name);
    require(record.example >= before.example && record.origin_end >= before.origin_end &&
                record.origin_end <= origins_.size(),
            "{} is damaged: its pictures are out of order. Remove it.", name);
    before = record;
  }
}

Images ImageStore::from_pixels(std::vector<ImageInfo> facts, Tensors pixels) {
  expect(facts.size() == pixels.size(), "Gallery: {} pictures and {} tensors", facts.size(),
         pixels.size());
  const auto gallery = std::make_shared<ImageStore>();
  for (size_t i = 0; i < facts.size(); ++i) {
    pixels[i] = pixels[i].detach().to(at::kCPU, at::kFloat).contiguous();
    facts[i].key = Hash()
                       .add(facts[i].height)
                       .add(facts[i].width)
                       .add_bytes(pixels[i].const_data_ptr(), pixels[i].nbytes())
                       .value();
    gallery->add(0, facts[i], std::to_string(i));
  }
  gallery->set_loader([all = std::move(pixels)](std::string_view origin) {
    return all.at(std::stoul(std::string(origin)));
  });
  return gallery->images_of(0);
}

void ImageStore::add(int64_t example, const ImageInfo& facts, std::string_view origin) {
  expect(records_.empty() || records_.end()[-1].example <= example,
         "Gallery: example {} comes out of order", example);
  origins_.grow_to(origins_.size() + std::ssize(origin));
  std::ranges::copy(origin, origins_.end() - origin.size());
  records_.push_back({example, origins_.size(), facts});
  if (records_.size() % 64 == 0) origins_.buffer().release();
}

void ImageStore::save(store::SectionWriter& file) const {
  constexpr size_t kPiece = size_t{16} << 20;
  file.add("pictures", records_);
  for (auto rest = std::as_bytes(std::span(origins_)); !rest.empty();) {
    const size_t count = std::min(rest.size(), kPiece);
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

std::string_view ImageStore::origin(int64_t number) const {
  const int64_t end = records_.at(number).origin_end;
  return {origins_.begin() + (number > 0 ? records_[number - 1].origin_end : 0),
          origins_.begin() + end};
}

Tensor ImageStore::pixels(int64_t number) const {
  expect(static_cast<bool>(loader_), "Gallery: it has no reader for its pictures");
  const Tensor made = loader_(origin(number));
  origins_.buffer().release();
  return made;
}

}  // namespace burnish::data
