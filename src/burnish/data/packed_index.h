#pragma once

#include <memory>
#include <string>
#include <vector>

#include "burnish/data/corpus.h"
#include "burnish/data/mixing.h"
#include "burnish/data/packing.h"
#include "burnish/data/statistics.h"

namespace burnish::data {

enum class Packing : uint8_t {
  kNone,
  kBestFit,       // an example that is longer than a row gets one to itself
  kBestFitSplit,  // it is split into several documents
  kWrapped,       // examples are joined and sliced, and attention crosses between them
  kFill,          // the same slices, but each example's part in one is a document of its own
};

struct DatasetOptions {
  int64_t max_length = 0;      // 0 is no limit
  int64_t packing_length = 0;  // 0 takes max_length
  bool keep_end = false;
  Packing packing = Packing::kNone;
  bool drop_long = false;  // in place of cutting
  bool tighten = false;    // see `pack`
  /// Examples that train none of these are counted.
  std::vector<int64_t> stop_ids;

  /// The tokens in a full packed row.
  [[nodiscard]] int64_t capacity() const {
    return packing_length > 0 ? packing_length : max_length;
  }

  /// From TRL's max_length, truncation_mode, packing and packing_strategy, with packing_length,
  /// tighten and stop_token_ids.
  static DatasetOptions from_json(const std::string& text);
  static DatasetOptions from_fields(const Fields& fields);
};

/// Tokens that attend to each other: an example, or a part of one. A wrapped one runs on into the
/// examples that follow.
struct Document {
  int64_t start = 0;  // in its example's corpus
  int64_t length = 0;
  int64_t targets = 0;
  int64_t example = 0;  // among the picks
};

/// What one source adds to a data set.
struct SourceCounts {
  int64_t examples = 0;  // with repeats
  int64_t tokens = 0;
  int64_t targets = 0;
};

using Corpora = std::vector<std::shared_ptr<const Corpus>>;

/// Where each row's tokens lie, and all else that takes a pass over them to know. Saved, it lets a
/// run start without that pass.
struct PackedIndex {
  store::MappedArray<ExampleRef> examples;
  store::MappedArray<Document> documents;
  Bins sequences;

  DatasetSummary summary;
  std::vector<SourceCounts> sources;
  DatasetStatistics statistics;  // its rows are the picks' bits
  Occurrences truncated;         // as are these
  Occurrences missing_stop;
  int64_t longest_sequence = 0;
  int64_t min_id = 0;  // of all tokens and labels
  int64_t max_id = 0;
  uint64_t fingerprint = 0;

  static PackedIndex make(const Corpora& corpora, store::MappedArray<ExampleRef> picks,
                          const DatasetOptions& options);
  /// Throws InputError for a file that cannot be used.
  static PackedIndex load(const store::Path& path);
  void save(const store::Path& path) const;
  /// Whether each of a loaded layout's indices leads somewhere.
  [[nodiscard]] bool is_in_bounds(const Corpora& corpora) const;

  /// Replaces what `into` holds.
  void read(const Corpora& corpora, const Document& document, LabeledTokens& into) const;
  [[nodiscard]] Images images(const Corpora& corpora, const Document& document) const;
};

}  // namespace burnish::data
