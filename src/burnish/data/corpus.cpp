#include "burnish/data/corpus.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "burnish/core/error.h"

namespace burnish::data {
namespace {

template <class T>
void convert_ids(const std::byte* ids, int64_t start, std::span<int32_t> into) {
  const T* from = reinterpret_cast<const T*>(ids) + start;
  for (int32_t& id : into) {
    const int64_t value = *from++;  // NOLINT(bugprone-signed-char-misuse)
    id = std::in_range<int32_t>(value) ? static_cast<int32_t>(value) : -1;
  }
}

}  // namespace

void Examples::add(std::span<const int32_t> example, int64_t first_trained) {
  for (int64_t i = 0; i < std::ssize(example); ++i) {
    tokens.push_back(example[i]);
    labels.push_back(i < first_trained ? kIgnoreIndex : example[i]);
  }
  offsets.push_back(std::ssize(tokens));
  locations.push_back(size() + 1);
}

std::string LocationFormatter::operator()(int64_t location) const {
  for (auto file = files.rbegin(); file != files.rend(); ++file) {
    if (location > file->second) return file->first + std::to_string(location - file->second);
  }
  return prefix + std::to_string(location);
}

int64_t bytes_of(IdType type) { return std::array{1, 1, 2, 2, 4, 8}.at(static_cast<size_t>(type)); }

void CorpusIndex::append(const Examples& examples) {
  const auto& [tokens, labels, starts, prefix, new_locations, image_store] = examples;
  expect(labels.size() == tokens.size() && starts.size() == new_locations.size() + 1 &&
             starts.front() == 0 && starts.back() == std::ssize(tokens) &&
             std::ranges::is_sorted(starts),
         "Dataset: {} offsets are inconsistent with {} examples, {} tokens and {} labels",
         starts.size(), new_locations.size(), tokens.size(), labels.size());
  const int64_t before = offsets.end()[-1];
  for (int64_t i = 0; i < std::ssize(tokens); ++i) {
    const int64_t position = before + i;
    if (labels[i] == kIgnoreIndex) {
      ignored.grow_to(position / 8 + 1);
      ignored[position / 8] |= 1U << (position % 8);
    } else if (labels[i] != tokens[i]) {
      label_overrides.push_back({position, labels[i]});
    }
  }
  for (int64_t example = 0; example < examples.size(); ++example) {
    offsets.push_back(before + starts[example + 1]);
    locations.push_back(new_locations[example]);
  }
}

Corpus::Corpus(const Examples& examples)
    : type_(IdType::kInt32), formatter_{examples.location_prefix} {
  index_.append(examples);
  index_.image_store = examples.image_store;
  const auto bytes = std::as_bytes(std::span(examples.tokens));
  ids_.grow_to(bytes.size());
  std::ranges::copy(bytes, ids_.data());
}

Corpus::Corpus(store::MappedBuffer ids, IdType type, CorpusIndex index, LocationFormatter formatter,
               std::string metadata)
    : ids_(std::move(ids)),
      type_(type),
      index_(std::move(index)),
      formatter_(std::move(formatter)),
      metadata_(std::move(metadata)) {}

std::string Corpus::location(int64_t example) const {
  return formatter_(index_.locations.empty() ? example : index_.locations.at(example));
}

void Corpus::read(int64_t start, int64_t count, LabeledTokens& into) const {
  require(start >= 0 && count >= 0 && count <= tokens() - start,
          "The index of {}... points outside its {} tokens. Regenerate the files.",
          formatter_.prefix, tokens());
  const size_t before = into.tokens.size();
  into.tokens.resize(before + count);
  const auto ids = std::span(into.tokens).subspan(before);
  constexpr std::array kReaders{convert_ids<uint8_t>, convert_ids<int8_t>,  convert_ids<uint16_t>,
                                convert_ids<int16_t>, convert_ids<int32_t>, convert_ids<int64_t>};
  kReaders.at(static_cast<size_t>(type_))(ids_.data(), start, ids);

  into.labels.insert(into.labels.end(), ids.begin(), ids.end());
  const auto labels = std::span(into.labels).subspan(before);
  const int64_t masked_end = std::min(start + count, index_.ignored.size() * 8);
  const uint8_t* bits = index_.ignored.begin();
  for (int64_t at = start; at < masked_end; ++at) {
    if ((bits[at / 8] >> (at % 8) & 1) != 0) labels[at - start] = kIgnoreIndex;
  }
  const auto& overrides = index_.label_overrides;
  for (const auto* entry =
           std::ranges::lower_bound(overrides, start, {}, &CorpusIndex::LabelOverride::position);
       entry != overrides.end() && entry->position >= start && entry->position < start + count;
       ++entry) {
    labels[entry->position - start] = static_cast<int32_t>(entry->label);
  }

  // Mapped pages count toward RSS until they are released, and a page fault also maps its
  // neighbors.
  constexpr int64_t kFaultAroundBytes = 16 << 10;
  constexpr int64_t kMaxResidentBytes = 256 << 20;
  resident_bytes_ += count * bytes_of(type_) + kFaultAroundBytes;
  if (resident_bytes_ > kMaxResidentBytes) {
    resident_bytes_ = 0;
    ids_.release();
  }
}

}  // namespace burnish::data
