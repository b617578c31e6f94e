#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "burnish/data/batch.h"
#include "burnish/data/packing.h"

namespace burnish::data {

/// The label of a token that is not trained.
constexpr int32_t kIgnored = -100;

/// Tokenised examples, end to end. Labels are not shifted: a label stands at its own token.
struct Examples {
  std::vector<int32_t> tokens;
  std::vector<int32_t> labels;
  std::vector<int64_t> offsets{0};
  /// Messages name an example by this prefix and its place, such as "train.jsonl, line 7".
  std::string place_prefix = "row ";
  std::vector<int64_t> places;

  /// Adds an example whose tokens from `first_trained` on are trained.
  void add(std::span<const int32_t> example, int64_t first_trained = 0);
  [[nodiscard]] int64_t size() const { return std::ssize(places); }
};

enum class Packing : uint8_t {
  kNone,
  kBestFit,       // an example past max_length is cut
  kBestFitSplit,  // it is split into several documents
  kWrapped,       // examples are joined and sliced, and attention crosses between them
};

struct DatasetOptions {
  int64_t max_length = 1024;  // 0 is no limit
  bool keep_end = false;
  Packing packing = Packing::kNone;

  /// From TRL's max_length, truncation_mode, packing and packing_strategy.
  static DatasetOptions from_json(const std::string& text);
};

/// Tokens that attend to each other: an example, or a part of one.
struct Document {
  int64_t start = 0;
  int64_t length = 0;
  int64_t targets = 0;
  int64_t example = 0;
};

struct DatasetSummary {
  int64_t examples = 0;
  int64_t dropped = 0;  // examples with no trained token left
  int64_t truncated = 0;
  int64_t tokens = 0;
  int64_t targets = 0;
  int64_t longest = 0;
  std::vector<std::string> first_dropped;
};

/// Examples that are cut to length and grouped into rows. A row is what a batch size counts: one
/// document, or with packing several.
class Dataset {
 public:
  explicit Dataset(Examples examples, const DatasetOptions& options = {});

  [[nodiscard]] const Groups& rows() const { return rows_; }
  [[nodiscard]] const std::vector<Document>& documents() const { return documents_; }
  [[nodiscard]] const DatasetSummary& summary() const { return summary_; }
  [[nodiscard]] std::string place(int64_t document) const;
  /// Changes with any token, label, cut or grouping.
  [[nodiscard]] uint64_t fingerprint() const;

  /// Refuses ids outside a model's vocabulary, and documents past its last position.
  void require_fit(int64_t vocab_size, std::optional<int64_t> max_positions) const;

  /// With a `noise_seed`, each token gets a dropout key from it, its document and its position.
  [[nodiscard]] Batch batch(std::span<const int64_t> documents,
                            std::optional<uint64_t> noise_seed = {}) const;

 private:
  [[nodiscard]] std::string example_place(int64_t example) const;
  [[nodiscard]] int64_t count_targets(int64_t start, int64_t length) const;
  void check_examples() const;
  bool add_document(int64_t start, int64_t length, int64_t example);
  void note_dropped(int64_t example);
  void cut(const DatasetOptions& options);
  void wrap(int64_t length);

  Examples examples_;
  std::vector<Document> documents_;
  Groups rows_;
  DatasetSummary summary_;
};

}  // namespace burnish::data
