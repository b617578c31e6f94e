#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "burnish/data/images.h"
#include "burnish/store/section_file.h"

/// What a data set is like, for people to read before they train on it.
namespace burnish::data {

struct DatasetSummary {
  int64_t examples = 0;
  int64_t dropped = 0;  // examples with no trained token left
  int64_t truncated = 0;
  int64_t tokens = 0;
  int64_t targets = 0;
  int64_t longest = 0;
  std::vector<std::string> first_dropped;

  /// Counts an example, and names it if it is among the first.
  void drop(const std::function<std::string()>& describe);
};

/// How often something was found, and the first row that it is about.
struct Occurrences {
  int64_t count = 0;
  int64_t first = -1;
  int64_t duplicate_of = -1;  // the row that it repeats, if any

  void add(int64_t found_row, int64_t other_row = -1);
};

/// Lengths and hashes of rows. A row is any number that its data set can name.
class DatasetStatistics {
 public:
  /// Only `prompt` tokens come before the first trained one. A row that comes again is no duplicate
  /// of itself.
  void add(int64_t row, std::span<const int32_t> tokens, int64_t prompt, int64_t length,
           std::span<const Image> pictures = {});
  /// Comes after the last `add`.
  void finish();

  /// How many rows have each length.
  [[nodiscard]] const std::map<int64_t, int64_t>& lengths() const { return lengths_; }
  /// The length that this share of the rows do not exceed.
  [[nodiscard]] int64_t quantile(double share) const;
  /// Rows that repeat an earlier one's tokens.
  [[nodiscard]] const Occurrences& duplicates() const { return duplicates_; }
  /// Rows whose tokens `other` has too.
  [[nodiscard]] Occurrences shared_examples(const DatasetStatistics& other) const {
    return intersect(examples_, other.examples_);
  }
  /// Rows whose prompt `other` has too.
  [[nodiscard]] Occurrences shared_prompts(const DatasetStatistics& other) const {
    return intersect(prompts_, other.prompts_);
  }

  void save(store::SectionWriter& file) const;
  static DatasetStatistics load(const store::SectionReader& file);

 private:
  struct HashEntry {
    uint64_t hash = 0;
    int64_t example = 0;
    auto operator<=>(const HashEntry&) const = default;
  };
  static Occurrences intersect(const store::MappedArray<HashEntry>& marks,
                               const store::MappedArray<HashEntry>& among);

  std::map<int64_t, int64_t> lengths_;
  store::MappedArray<HashEntry> examples_;
  store::MappedArray<HashEntry> prompts_;
  Occurrences duplicates_;
};

}  // namespace burnish::data
