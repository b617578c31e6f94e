#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "burnish/data/batch.h"
#include "burnish/data/packed_index.h"

namespace burnish::data {

struct Source {
  std::shared_ptr<const Corpus> corpus;
  Subset subset;
};

/// Examples that are mixed, cut to length and grouped into rows. A row is what a batch size counts:
/// one document, or with packing several.
class Dataset {
 public:
  explicit Dataset(const Examples& examples, const DatasetOptions& options = {});
  /// With a `cache` file, the layout is read from there if it is whole, and otherwise made and
  /// written. Its name must change with any of the other arguments.
  Dataset(std::span<const Source> sources, const MixOptions& mixing, const DatasetOptions& options,
          const store::Path& cache = {});

  [[nodiscard]] const Bins& sequences() const { return index_->sequences; }
  [[nodiscard]] const store::MappedArray<Document>& documents() const { return index_->documents; }
  [[nodiscard]] const DatasetSummary& summary() const { return index_->summary; }
  [[nodiscard]] const PackedIndex& packed_index() const { return *index_; }
  [[nodiscard]] std::string location(int64_t document) const;
  [[nodiscard]] std::string location_of_longest() const;
  /// Names a row of the layout's findings.
  [[nodiscard]] std::string location_of(int64_t found_row) const;
  /// Changes with any token, label, cut or grouping.
  [[nodiscard]] uint64_t fingerprint() const { return index_->fingerprint; }

  /// Refuses ids outside a model's vocabulary, and documents past its last position.
  void check_model_limits(int64_t vocab_size, std::optional<int64_t> max_positions) const;

  /// A document as it is trained: its first label is kIgnored.
  [[nodiscard]] LabeledTokens read(int64_t document) const;
  [[nodiscard]] Images images(int64_t document) const {
    return index_->images(corpora_, documents().at(document));
  }
  /// Calls `visit` with each document that has pictures.
  void for_each_with_images(const std::function<void(int64_t document)>& visit) const;
  /// With a `noise_seed`, each token gets a dropout key from it, its document and its position.
  [[nodiscard]] Batch batch(std::span<const int64_t> documents,
                            std::optional<uint64_t> noise_seed = {}) const;

 private:
  Corpora corpora_;
  std::shared_ptr<const PackedIndex> index_;
};

}  // namespace burnish::data
