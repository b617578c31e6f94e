#include "burnish/data/packed_index.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "burnish/core/hash.h"
#include "burnish/data/model_limits.h"

namespace burnish::data {
namespace {

/// TRL packs so many examples at a time. Up to there, plain best fit gives its very rows.
constexpr int64_t kPackedAsInTrl = 1000;

bool is_trained(int32_t label) { return label != kIgnoreIndex; }

/// Nothing predicts a document's first token, so its label never counts.
int64_t count_targets(std::span<const int32_t> labels) {
  return labels.empty() ? 0 : std::ranges::count_if(labels.subspan(1), is_trained);
}

/// Reads each picked example once, and makes its documents.
class Cutter {
 public:
  Cutter(const Corpora& corpora, const DatasetOptions& options, PackedIndex& layout)
      : corpora_(corpora), options_(options), layout_(layout), summary_(layout.summary) {}

  void cut_all() {
    summary_.examples = layout_.examples.size();
    layout_.sources.resize(corpora_.size());
    for (example_ = 0; example_ < summary_.examples; ++example_) cut_next();
    if (options_.packing == Packing::kWrapped || options_.packing == Packing::kFill) end_slice();
    layout_.statistics.finish();
    require(summary_.examples > 0, "The data set has no rows. Check its path and split.");
    require(
        !layout_.documents.empty(),
        "None of the {} rows has a token to train on, starting with {}. {}", summary_.examples,
        place_of(0),
        has_labels_ && options_.max_length > 0
            ? formatted("Raise max_length, which is {}, or check the labels.", options_.max_length)
            : "Check the rows' labels and completions.");
  }

 private:
  [[nodiscard]] ExampleRef pick() const { return layout_.examples[example_]; }
  [[nodiscard]] int64_t row() const { return static_cast<int64_t>(pick().bits); }
  [[nodiscard]] std::string place_of(int64_t example) const {
    const ExampleRef pick = layout_.examples[example];
    return corpora_[pick.source()]->location(pick.example());
  }
  [[nodiscard]] std::span<const int32_t> labels(int64_t first, int64_t count) const {
    return std::span(passage_.labels).subspan(first, count);
  }

  void cut_next() {
    const Corpus& corpus = *corpora_.at(pick().source());
    start_ = corpus.start(pick().example());
    const int64_t whole = corpus.length(pick().example());
    passage_.clear();
    corpus.read(start_, whole, passage_);
    const auto first_trained = std::ranges::find_if(passage_.labels, is_trained);
    const Images pictures = corpus.image_store()->images_of(pick().example());
    if (!pictures.empty()) require_start_is_kept();
    layout_.statistics.add(row(), passage_.tokens, first_trained - passage_.labels.begin(), whole,
                           pictures);
    has_labels_ = has_labels_ || count_targets(passage_.labels) > 0;
    ++layout_.sources[pick().source()].examples;

    const int64_t most = options_.max_length > 0 ? std::min(whole, options_.max_length) : whole;
    int64_t first = 0;
    int64_t count = whole;
    bool kept = false;
    if (options_.packing == Packing::kWrapped || options_.packing == Packing::kFill) {
      kept = slice(whole);
    } else if (options_.packing == Packing::kBestFitSplit) {
      const int64_t piece = options_.capacity();
      for (int64_t at = 0; at < whole; at += piece) kept |= add(at, std::min(piece, whole - at));
    } else if (most == whole || !options_.drop_long) {
      // As in TRL, packing keeps the start.
      if (options_.keep_end && options_.packing == Packing::kNone) first = whole - most;
      count = truncate_at_image_boundary(pictures, most);
      kept = add(first, count);
      if (kept && count < whole) layout_.truncated.add(row());
      summary_.truncated = layout_.truncated.count;
    }
    if (!kept) {
      summary_.drop([&] { return place_of(example_); });
    } else if (const auto part = labels(first, count), stops = part.subspan(count > 1 ? 1 : 0);
               !options_.stop_ids.empty() &&
               std::ranges::find_first_of(stops, options_.stop_ids) == stops.end()) {
      layout_.missing_stop.add(row());
    }
  }

  /// Text that has lost its picture would teach the model to make things up.
  void require_start_is_kept() const {
    require(options_.packing == Packing::kNone || options_.packing == Packing::kBestFit,
            "{} has a picture, which this packing_strategy could part from its text. Use bfd.",
            place_of(example_));
    require(!options_.keep_end || options_.packing != Packing::kNone,
            "{} has a picture, which truncation_mode keep_end could cut off. Use keep_start or "
            "drop.",
            place_of(example_));
  }

  void count_for_source(int64_t tokens, int64_t targets) {
    layout_.sources[pick().source()].tokens += tokens;
    layout_.sources[pick().source()].targets += targets;
  }

  void keep(const Document& document) {
    if (options_.packing != Packing::kBestFit && options_.packing != Packing::kBestFitSplit)
      layout_.sequences.items.push_back(layout_.documents.size());
    if (options_.packing == Packing::kNone) layout_.sequences.close_bin();
    layout_.documents.push_back(document);
    summary_.tokens += document.length;
    summary_.targets += document.targets;
    summary_.longest = std::max(summary_.longest, document.length);
  }

  /// Makes a document of a part of the example, if that has something to learn from.
  bool add(int64_t first, int64_t count) {
    const int64_t targets = count_targets(labels(first, count));
    if (targets == 0) return false;
    keep({start_ + first, count, targets, example_});
    count_for_source(count, targets);
    return true;
  }

  /// Lays the example over slices of a row's capacity. Returns whether any of it is trained.
  bool slice(int64_t whole) {
    bool trained = false;
    for (int64_t at = 0, count = 0; at < whole; at += count) {
      count = std::min(whole - at, options_.capacity() - slice_.length);
      if (slice_.length == 0) slice_ = {.start = start_ + at, .example = example_};
      if (options_.packing == Packing::kFill) {
        trained |= add(at, count);
      } else {
        const bool first_counts = slice_.length > 0 && is_trained(passage_.labels[at]);
        const int64_t targets = count_targets(labels(at, count)) + (first_counts ? 1 : 0);
        slice_.targets += targets;
        count_for_source(count, targets);
        trained |= targets > 0;
      }
      slice_.length += count;
      if (slice_.length == options_.capacity()) end_slice();
    }
    return trained;
  }

  void end_slice() {
    if (slice_.targets > 0) keep(slice_);
    layout_.sequences.close_bin();
    slice_ = {};
  }

  const Corpora& corpora_;
  const DatasetOptions& options_;
  PackedIndex& layout_;
  DatasetSummary& summary_;
  int64_t example_ = 0;
  int64_t start_ = 0;
  LabeledTokens passage_;
  Document slice_;
  bool has_labels_ = false;
};

void pack_documents(const DatasetOptions& options, PackedIndex& layout) {
  store::MappedArray<int64_t> lengths(layout.documents.size());
  // A longer document counts as one that fills a row exactly, so it gets that row to itself.
  std::ranges::transform(layout.documents, lengths.begin(), [&](const Document& document) {
    return std::min(document.length, options.capacity());
  });
  layout.documents.buffer().release();
  layout.sequences = pack(lengths, options.capacity(),
                          options.tighten && layout.summary.examples > kPackedAsInTrl);
}

/// Checkpoints hold the fingerprint, so how it is made cannot change.
void read_rows(const Corpora& corpora, PackedIndex& layout) {
  Hash hash;
  LabeledTokens passage;
  for (const auto row : layout.sequences) {
    hash.add(row.size());
    int64_t length = 0;
    for (const int64_t index : row) {
      layout.read(corpora, layout.documents[index], passage);
      hash.add(passage.tokens.size());
      hash_images(hash, layout.images(corpora, layout.documents[index]));
      length += std::ssize(passage.tokens);
      for (size_t i = 0; i < passage.tokens.size(); ++i) {
        const int32_t token = passage.tokens[i];
        const int32_t label = passage.labels[i];
        hash.add(uint64_t{static_cast<uint32_t>(token)} << 32 | static_cast<uint32_t>(label));
        const int32_t other = is_trained(label) ? label : token;
        layout.min_id = std::min<int64_t>(layout.min_id, std::min(token, other));
        layout.max_id = std::max<int64_t>(layout.max_id, std::max(token, other));
      }
    }
    layout.longest_sequence = std::max(layout.longest_sequence, length);
  }
  layout.fingerprint = hash.value();
}

}  // namespace

DatasetOptions DatasetOptions::from_json(const std::string& text) {
  return from_fields(Fields::parse(text, "Options"));
}

DatasetOptions DatasetOptions::from_fields(const Fields& fields) {
  DatasetOptions options;
  fields.update("max_length", options.max_length);
  fields.update("packing_length", options.packing_length);
  const size_t mode = fields.choice("truncation_mode", {"keep_start", "keep_end", "drop"});
  options.keep_end = mode == 1;
  options.drop_long = mode == 2;
  const size_t strategy =
      fields.choice("packing_strategy", {"bfd", "bfd_split", "wrapped", "fill"});
  if (fields.get("packing", false)) options.packing = static_cast<Packing>(strategy + 1);
  fields.update("tighten", options.tighten);
  fields.update("stop_token_ids", options.stop_ids);
  fields.reject_unknown();
  return options;
}

PackedIndex PackedIndex::make(const Corpora& corpora, store::MappedArray<ExampleRef> picks,
                              const DatasetOptions& options) {
  require_max_length(options.max_length);
  require(options.packing == Packing::kNone || options.capacity() >= 2,
          "Packing needs a length of 2 or more to fill. Set packing_length or max_length.");
  PackedIndex layout{.examples = std::move(picks)};
  Cutter(corpora, options, layout).cut_all();
  if (options.packing == Packing::kBestFit || options.packing == Packing::kBestFitSplit)
    pack_documents(options, layout);
  read_rows(corpora, layout);
  return layout;
}

void PackedIndex::read(const Corpora& corpora, const Document& document,
                       LabeledTokens& into) const {
  into.clear();
  for (int64_t example = document.example; std::ssize(into.tokens) < document.length; ++example) {
    require(example < examples.size(),
            "A cached row runs past the last example. Empty the token cache, or set dataset_cache "
            "to false.");
    const ExampleRef pick = examples[example];
    const Corpus& corpus = *corpora.at(pick.source());
    const int64_t start =
        example == document.example ? document.start : corpus.start(pick.example());
    const int64_t wanted = document.length - std::ssize(into.tokens);
    corpus.read(start, std::min(wanted, corpus.start(pick.example() + 1) - start), into);
  }
}

Images PackedIndex::images(const Corpora& corpora, const Document& document) const {
  const ExampleRef pick = examples.at(document.example);
  Images all = corpora.at(pick.source())->image_store()->images_of(pick.example());
  std::erase_if(all, [&](const Image& picture) { return picture.end() > document.length; });
  return all;
}

}  // namespace burnish::data
