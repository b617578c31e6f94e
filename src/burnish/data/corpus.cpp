#include "burnish/data/corpus.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "burnish/core/error.h"

namespace burnish::data {
namespace {

template <class T>
void widen(const std::byte* ids, int64_t start, std::span<int32_t> into) {
  const T* from = reinterpret_cast<const T*>(ids) + start;
  for (int32_t& id : into) {
    const int64_t wide = *from++;  // NOLINT(bugprone-signed-char-misuse)
    id = std::in_range<int32_t>(wide) ? static_cast<int32_t>(wide) : -1;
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

std::string LocationFormatter::operator()(int64_t place) const {
  for (auto file = files.rbegin(); file != files.rend(); ++file) {
    if (place > file->second) return file->first + std::to_string(place - file->second);
  }
  return prefix + std::to_string(place);
}

int64_t bytes_of(IdType type) { return std::array{1, 1, 2, 2, 4, 8}.at(static_cast<size_t>(type)); }

void CorpusIndex::append(const Examples& examples) {
  const auto& [tokens, labels, starts, prefix, own_places, pictures] = examples;
  expect(labels.size() == tokens.size() && starts.size() == own_places.size() + 1 &&
             starts.front() == 0 && starts.back() == std::ssize(tokens) &&
             std::ranges::is_sorted(starts),
         "Dataset: {} offsets do not lay out {} examples of {} tokens and {} labels", starts.size(),
         own_places.size(), tokens.size(), labels.size());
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
    locations.push_back(own_places[example]);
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

Corpus::Corpus(store::MappedBuffer ids, IdType type, CorpusIndex index, LocationFormatter naming,
               std::string about)
    : ids_(std::move(ids)),
      type_(type),
      index_(std::move(index)),
      formatter_(std::move(naming)),
      metadata_(std::move(about)) {}

std::string Corpus::location(int64_t example) const {
  return formatter_(index_.locations.empty() ? example : index_.locations.at(example));
}

void Corpus::read(int64_t start, int64_t count, LabeledTokens& into) const {
  require(start >= 0 && count >= 0 && count <= tokens() - start,
          "The index of {}... points outside its {} tokens. Make the files again.",
          formatter_.prefix, tokens());
  const size_t before = into.tokens.size();
  into.tokens.resize(before + count);
  const auto ids = std::span(into.tokens).subspan(before);
  constexpr std::array kReaders{widen<uint8_t>, widen<int8_t>,  widen<uint16_t>,
                                widen<int16_t>, widen<int32_t>, widen<int64_t>};
  kReaders.at(static_cast<size_t>(type_))(ids_.data(), start, ids);

  into.labels.insert(into.labels.end(), ids.begin(), ids.end());
  const auto labels = std::span(into.labels).subspan(before);
  const int64_t masked_end = std::min(start + count, index_.ignored.size() * 8);
  const uint8_t* bits = index_.ignored.begin();
  for (int64_t at = start; at < masked_end; ++at) {
    if ((bits[at / 8] >> (at % 8) & 1) != 0) labels[at - start] = kIgnoreIndex;
  }
  const auto& odd = index_.label_overrides;
  for (const auto* one =
           std::ranges::lower_bound(odd, start, {}, &CorpusIndex::LabelOverride::position);
       one != odd.end() && one->position >= start && one->position < start + count; ++one) {
    labels[one->position - start] = static_cast<int32_t>(one->label);
  }

  // Mapped pages count as the process's until it lets go. A fault also maps the neighbours.
  constexpr int64_t kNeighbours = 16 << 10;
  constexpr int64_t kMostMapped = 256 << 20;
  resident_bytes_ += count * bytes_of(type_) + kNeighbours;
  if (resident_bytes_ > kMostMapped) {
    resident_bytes_ = 0;
    ids_.release();
  }
}

}  // namespace burnish::data
