#include "burnish/data/dataset.h"

#include <algorithm>
#include <array>

#include "burnish/core/error.h"
#include "burnish/core/hash.h"
#include "burnish/data/fit.h"

namespace burnish::data {
namespace {

std::optional<Layout> saved_layout(const store::Path& cache, const Corpora& corpora) {
  try {
    Layout layout = Layout::load(cache);
    return layout.stays_inside(corpora) ? std::optional(std::move(layout)) : std::nullopt;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

}  // namespace

Dataset::Dataset(const Examples& examples, const DatasetOptions& options)
    : Dataset(std::array{Source{std::make_shared<Corpus>(examples)}}, {}, options) {}

Dataset::Dataset(std::span<const Source> sources, const MixOptions& mixing,
                 const DatasetOptions& options, const store::Path& cache) {
  std::vector<MixSource> parts;
  for (const Source& source : sources) {
    const Corpus* corpus = corpora_.emplace_back(source.corpus).get();
    parts.push_back({corpus->size(), source.portion,
                     [corpus](int64_t example) { return corpus->length(example); }});
  }
  std::optional<Layout> layout = cache.empty() ? std::nullopt : saved_layout(cache, corpora_);
  if (!layout) {
    layout = Layout::make(corpora_, mix(parts, mixing), options);
    if (!cache.empty()) layout->save(cache);
  }
  layout_ = std::make_shared<Layout>(*std::move(layout));
}

std::string Dataset::place_of(int64_t found_row) const {
  const Pick pick{static_cast<uint64_t>(found_row)};
  return corpora_.at(pick.source())->place(pick.example());
}

std::string Dataset::place(int64_t document) const {
  return place_of(static_cast<int64_t>(layout_->picks.at(documents().at(document).example).bits));
}

std::string Dataset::place_of_longest() const {
  return place(std::ranges::max_element(documents(), {}, &Document::length) - documents().begin());
}

void Dataset::require_fit(int64_t vocab_size, std::optional<int64_t> max_positions) const {
  const auto outside = [&](int64_t id) { return id < 0 || id >= vocab_size; };
  const auto too_long = [&](int64_t length) { return max_positions && length > *max_positions; };
  if (!outside(layout_->least_id) && !outside(layout_->most_id) && !too_long(summary().longest))
    return;
  Passage passage;
  for (int64_t index = 0; index < documents().size(); ++index) {
    layout_->read(corpora_, documents()[index], passage);
    if (too_long(documents()[index].length)) {
      refuse_length(place(index), documents()[index].length, *max_positions);
    }
    for (size_t i = 0; i < passage.tokens.size(); ++i) {
      const int32_t token = passage.tokens[i];
      const int32_t label = passage.labels[i];
      if (!outside(token) && (label == kIgnored || !outside(label))) continue;
      refuse_id(place(index), outside(token) ? token : label, vocab_size);
    }
  }
}

Passage Dataset::read(int64_t document) const {
  Passage passage;
  layout_->read(corpora_, documents().at(document), passage);
  passage.labels.at(0) = kIgnored;
  return passage;
}

void Dataset::for_pictured(const std::function<void(int64_t)>& visit) const {
  if (std::ranges::all_of(corpora_, [](const auto& own) { return own->gallery()->size() == 0; }))
    return;
  for (int64_t document = 0; document < documents().size(); ++document) {
    if (!pictures(document).empty()) visit(document);
  }
}

Batch Dataset::batch(std::span<const int64_t> documents, std::optional<uint64_t> noise_seed) const {
  Batch batch;
  for (const int64_t index : documents) {
    const auto [tokens, labels] = read(index);
    const int64_t first_state = batch.size();
    batch.append(tokens);
    batch.show(pictures(index), first_state);
    for (int64_t position = 0; position < std::ssize(tokens); ++position) {
      if (noise_seed) {
        const uint32_t key = Hash().add(*noise_seed).add(index).add(position).value32();
        batch.noise_keys.push_back(static_cast<int32_t>(key));
      }
      if (labels[position] == kIgnored) continue;
      batch.targets.states.push_back(first_state + position - 1);
      batch.targets.ids.push_back(labels[position]);
      batch.targets.documents.push_back(index);
    }
  }
  return batch;
}

}  // namespace burnish::data
