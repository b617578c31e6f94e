#include "burnish/data/dataset.h"

#include <algorithm>

#include "burnish/core/error.h"
#include "burnish/core/fields.h"
#include "burnish/core/hash.h"

namespace burnish::data {

void Examples::add(std::span<const int32_t> example, int64_t first_trained) {
  for (int64_t i = 0; i < std::ssize(example); ++i) {
    tokens.push_back(example[i]);
    labels.push_back(i < first_trained ? kIgnored : example[i]);
  }
  offsets.push_back(std::ssize(tokens));
  places.push_back(size() + 1);
}

DatasetOptions DatasetOptions::from_json(const std::string& text) {
  const Fields fields = Fields::parse(text, "Options");
  DatasetOptions options;
  fields.update("max_length", options.max_length);
  options.keep_end = fields.choice("truncation_mode", {"keep_start", "keep_end"}) == 1;
  const size_t strategy = fields.choice("packing_strategy", {"bfd", "bfd_split", "wrapped"});
  if (fields.get("packing", false)) options.packing = static_cast<Packing>(strategy + 1);
  fields.refuse_unread();
  return options;
}

Dataset::Dataset(Examples examples, const DatasetOptions& options)
    : examples_(std::move(examples)) {
  check_examples();
  require(options.max_length == 0 || options.max_length >= 2,
          "max_length is {}, but it takes 2 tokens to predict one. Raise it.", options.max_length);
  require(options.packing == Packing::kNone || options.max_length > 0,
          "Packing needs a length to fill. Set max_length.");
  summary_.examples = examples_.size();
  if (options.packing == Packing::kWrapped) {
    wrap(options.max_length);
  } else {
    cut(options);
  }
  require(examples_.size() > 0, "The data set has no rows. Check its path and split.");
  require(!documents_.empty(), "None of the {} rows has a token to train on, starting with {}. {}",
          examples_.size(), example_place(0),
          count_targets(0, std::ssize(examples_.tokens)) > 0 && options.max_length > 0
              ? formatted("Raise max_length, which is {}, or check the labels.", options.max_length)
              : "Check the rows' labels and completions.");

  if (options.packing == Packing::kBestFit || options.packing == Packing::kBestFitSplit) {
    std::vector<int64_t> lengths;
    lengths.reserve(documents_.size());
    for (const Document& document : documents_) lengths.push_back(document.length);
    rows_ = pack_best_fit(lengths, options.max_length);
  } else {
    for (int64_t document = 0; document < std::ssize(documents_); ++document)
      rows_.push_back({document});
  }
}

void Dataset::check_examples() const {
  const auto& offsets = examples_.offsets;
  expect(examples_.labels.size() == examples_.tokens.size() &&
             offsets.size() == examples_.places.size() + 1 && offsets.front() == 0 &&
             offsets.back() == std::ssize(examples_.tokens) && std::ranges::is_sorted(offsets),
         "Dataset: {} offsets do not lay out {} examples of {} tokens and {} labels",
         offsets.size(), examples_.places.size(), examples_.tokens.size(), examples_.labels.size());
}

/// Nothing predicts a document's first token, so its label never counts.
int64_t Dataset::count_targets(int64_t start, int64_t length) const {
  if (length < 2) return 0;
  const auto first = examples_.labels.begin() + start;
  return length - 1 - std::count(first + 1, first + length, kIgnored);
}

bool Dataset::add_document(int64_t start, int64_t length, int64_t example) {
  const int64_t targets = count_targets(start, length);
  if (targets == 0) return false;
  documents_.push_back({start, length, targets, example});
  summary_.tokens += length;
  summary_.targets += targets;
  summary_.longest = std::max(summary_.longest, length);
  return true;
}

void Dataset::note_dropped(int64_t example) {
  constexpr size_t kNamed = 5;
  ++summary_.dropped;
  if (summary_.first_dropped.size() < kNamed)
    summary_.first_dropped.push_back(example_place(example));
}

void Dataset::cut(const DatasetOptions& options) {
  for (int64_t example = 0; example < examples_.size(); ++example) {
    const int64_t start = examples_.offsets[example];
    const int64_t end = examples_.offsets[example + 1];
    const int64_t length =
        options.max_length > 0 ? std::min(end - start, options.max_length) : end - start;
    bool kept = false;
    if (options.packing == Packing::kBestFitSplit) {
      for (int64_t at = start; at < end; at += length) {
        kept |= add_document(at, std::min(length, end - at), example);
      }
    } else {
      const bool keep_end = options.keep_end && options.packing == Packing::kNone;  // as in TRL
      kept = add_document(keep_end ? end - length : start, length, example);
      if (kept && length < end - start) ++summary_.truncated;
    }
    if (!kept) note_dropped(example);
  }
}

void Dataset::wrap(int64_t length) {
  const int64_t total = std::ssize(examples_.tokens);
  for (int64_t start = 0; start < total; start += length) {
    const auto after = std::ranges::upper_bound(examples_.offsets, start);
    const int64_t example = after - examples_.offsets.begin() - 1;
    if (!add_document(start, std::min(length, total - start), example)) note_dropped(example);
  }
}

std::string Dataset::example_place(int64_t example) const {
  return example < examples_.size()
             ? examples_.place_prefix + std::to_string(examples_.places[example])
             : "";
}

std::string Dataset::place(int64_t document) const {
  return example_place(documents_.at(document).example);
}

uint64_t Dataset::fingerprint() const {
  Hash hash;
  for (const auto& row : rows_) {
    hash.add(row.size());
    for (const int64_t index : row) {
      const Document& document = documents_[index];
      hash.add(document.length);
      for (int64_t i = document.start; i < document.start + document.length; ++i) {
        hash.add(uint64_t{static_cast<uint32_t>(examples_.tokens[i])} << 32 |
                 static_cast<uint32_t>(examples_.labels[i]));
      }
    }
  }
  return hash.value();
}

void Dataset::require_fit(int64_t vocab_size, std::optional<int64_t> max_positions) const {
  const auto outside = [&](int32_t id) { return id < 0 || id >= vocab_size; };
  for (const Document& document : documents_) {
    if (max_positions && document.length > *max_positions) {
      refuse("{} has {} tokens, but the model has only {} positions. Lower max_length to that.",
             example_place(document.example), document.length, *max_positions);
    }
    for (int64_t i = document.start; i < document.start + document.length; ++i) {
      const int32_t token = examples_.tokens[i];
      const int32_t label = examples_.labels[i];
      if (!outside(token) && (label == kIgnored || !outside(label))) continue;
      refuse(
          "{} has the id {}, but the model's vocabulary has {} tokens. Use the model's own "
          "tokenizer.",
          example_place(document.example), outside(token) ? token : label, vocab_size);
    }
  }
}

Batch Dataset::batch(std::span<const int64_t> documents, std::optional<uint64_t> noise_seed) const {
  Batch batch;
  for (const int64_t index : documents) {
    const Document& document = documents_.at(index);
    const int64_t first_state = batch.size();
    batch.append(std::span(examples_.tokens).subspan(document.start, document.length));
    for (int64_t position = 0; position < document.length; ++position) {
      if (noise_seed) {
        const uint32_t key = Hash().add(*noise_seed).add(index).add(position).value32();
        batch.noise_keys.push_back(static_cast<int32_t>(key));
      }
      const int32_t label = examples_.labels[document.start + position];
      if (position == 0 || label == kIgnored) continue;
      batch.targets.states.push_back(first_state + position - 1);
      batch.targets.ids.push_back(label);
      batch.targets.documents.push_back(index);
    }
  }
  return batch;
}

}  // namespace burnish::data
