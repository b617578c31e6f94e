#include "burnish/data/pictures.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "burnish/core/error.h"

namespace burnish::data {

Tensor Picture::pixels() const { return gallery->pixels(number); }

void Picture::add_noise_keys(int64_t from, int64_t count, std::vector<int32_t>& keys) const {
  for (int64_t i = from; noise_key && i < from + count; ++i)
    keys.push_back(static_cast<int32_t>(Hash().add(*noise_key).add(i).value32()));
}

void add_pictures(Hash& hash, std::span<const Picture> pictures) {
  for (const Picture& picture : pictures) {
    hash.add(picture.key).add(picture.first).add(picture.frames).add(picture.height);
    hash.add(picture.width).add(std::bit_cast<uint64_t>(picture.seconds));
  }
}

int64_t whole_within(std::span<const Picture> pictures, int64_t limit) {
  const auto cut =
      std::ranges::find_if(pictures, [&](const Picture& picture) { return picture.end() > limit; });
  return cut != pictures.end() ? std::min(limit, cut->first) : limit;
}

Gallery::Gallery(const store::Sections& file, const std::string& name)
    : records_(file.array<Record>("pictures")), origins_(file.array<char>("picture_origins")) {
  const auto is_size = [](int64_t size) { return size > 0 && std::in_range<int32_t>(size); };
  Record before;
  for (const Record& record : records_) {
    const PictureFacts& facts = record.facts;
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

Pictures Gallery::holding(std::vector<PictureFacts> facts, Tensors pixels) {
  expect(facts.size() == pixels.size(), "Gallery: {} pictures and {} tensors", facts.size(),
         pixels.size());
  const auto gallery = std::make_shared<Gallery>();
  for (size_t i = 0; i < facts.size(); ++i) {
    pixels[i] = pixels[i].detach().to(at::kCPU, at::kFloat).contiguous();
    facts[i].key = Hash()
                       .add(facts[i].height)
                       .add(facts[i].width)
                       .add_bytes(pixels[i].const_data_ptr(), pixels[i].nbytes())
                       .value();
    gallery->add(0, facts[i], std::to_string(i));
  }
  gallery->set_reader([all = std::move(pixels)](std::string_view origin) {
    return all.at(std::stoul(std::string(origin)));
  });
  return gallery->of(0);
}

void Gallery::add(int64_t example, const PictureFacts& facts, std::string_view origin) {
  expect(records_.empty() || records_.end()[-1].example <= example,
         "Gallery: example {} comes out of order", example);
  origins_.grow_to(origins_.size() + std::ssize(origin));
  std::ranges::copy(origin, origins_.end() - origin.size());
  records_.push_back({example, origins_.size(), facts});
  if (records_.size() % 64 == 0) origins_.buffer().release();
}

void Gallery::save(store::SectionWriter& file) const {
  constexpr size_t kPiece = size_t{16} << 20;
  file.add("pictures", records_);
  for (auto rest = std::as_bytes(std::span(origins_)); !rest.empty();) {
    const size_t count = std::min(rest.size(), kPiece);
    file.append("picture_origins", rest.first(count));
    origins_.buffer().release();
    rest = rest.subspan(count);
  }
}

Pictures Gallery::of(int64_t example) const {
  Pictures found;
  for (const Record& record : std::ranges::equal_range(records_, example, {}, &Record::example))
    found.push_back({record.facts, shared_from_this(), &record - records_.begin()});
  return found;
}

std::string_view Gallery::origin(int64_t number) const {
  const int64_t end = records_.at(number).origin_end;
  return {origins_.begin() + (number > 0 ? records_[number - 1].origin_end : 0),
          origins_.begin() + end};
}

Tensor Gallery::pixels(int64_t number) const {
  expect(static_cast<bool>(reader_), "Gallery: it has no reader for its pictures");
  const Tensor made = reader_(origin(number));
  origins_.buffer().release();
  return made;
}

}  // namespace burnish::data
