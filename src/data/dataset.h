#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "burnish/data/batch.h"
#include "burnish/data/layout.h"

namespace burnish::data {

struct Source {
  std::shared_ptr<const Corpus> corpus;
  Portion portion;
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

  [[nodiscard]] const Bins& rows() const { return layout_->rows; }
  [[nodiscard]] const store::Array<Document>& documents() const { return layout_->documents; }
  [[nodiscard]] const DatasetSummary& summary() const { return layout_->summary; }
  [[nodiscard]] const Layout& layout() const { return *layout_; }
  [[nodiscard]] std::string place(int64_t document) const;
  [[nodiscard]] std::string place_of_longest() const;
  /// Names a row of the layout's findings.
  [[nodiscard]] std::string place_of(int64_t found_row) const;
  /// Changes with any token, label, cut or grouping.
  [[nodiscard]] uint64_t fingerprint() const { return layout_->fingerprint; }

  /// Refuses ids outside a model's vocabulary, and documents past its last position.
  void require_fit(int64_t vocab_size, std::optional<int64_t> max_positions) const;

  /// A document as it is trained: its first label is kIgnored.
  [[nodiscard]] Passage read(int64_t document) const;
  [[nodiscard]] Pictures pictures(int64_t document) const {
    return layout_->pictures(corpora_, documents().at(document));
  }
  /// Calls `visit` with each document that has pictures.
  void for_pictured(const std::function<void(int64_t document)>& visit) const;
  /// With a `noise_seed`, each token gets a dropout key from it, its document and its position.
  [[nodiscard]] Batch batch(std::span<const int64_t> documents,
                            std::optional<uint64_t> noise_seed = {}) const;

 private:
  Corpora corpora_;
  std::shared_ptr<const Layout> layout_;
};

}  // namespace burnish::data
