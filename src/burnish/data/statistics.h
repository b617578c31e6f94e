#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "burnish/data/images.h"
#include "burnish/store/section_file.h"

/// Dataset statistics that are shown before training.
namespace burnish::data {

struct DatasetSummary {
  int64_t examples = 0;
  int64_t dropped = 0;  // examples with no trained token left
  int64_t truncated = 0;
  int64_t tokens = 0;
  int64_t targets = 0;
  int64_t longest = 0;
  std::vector<std::string> first_dropped;

  /// Counts a dropped example, and records the descriptions of the first few.
  void drop(const std::function<std::string()>& describe);
};

/// How many examples have some property, and the first of them.
struct Occurrences {
  int64_t count = 0;
  int64_t first = -1;
  int64_t duplicate_of = -1;  // the example that `first` duplicates, if any

  void add(int64_t example, int64_t original = -1);
};

/// Lengths and hashes of examples. An example id is any number that its dataset can map to a
/// location.
class DatasetStatistics {
 public:
  /// `prompt` is the number of tokens before the first target. An id that is added twice, as by
  /// oversampling, does not count as a duplicate.
  void add(int64_t example, std::span<const int32_t> tokens, int64_t prompt, int64_t length,
           std::span<const Image> images = {});
  /// Call this after the last `add`.
  void finish();

  /// The number of examples of each length.
  [[nodiscard]] const std::map<int64_t, int64_t>& lengths() const { return lengths_; }
  /// The length that this fraction of the examples do not exceed.
  [[nodiscard]] int64_t quantile(double fraction) const;
  /// Examples with the same tokens as an earlier one.
  [[nodiscard]] const Occurrences& duplicates() const { return duplicates_; }
  /// Examples that `other` also has.
  [[nodiscard]] Occurrences shared_examples(const DatasetStatistics& other) const {
    return intersect(examples_, other.examples_);
  }
  /// Examples whose prompt `other` also has.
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
  static Occurrences intersect(const store::MappedArray<HashEntry>& entries,
                               const store::MappedArray<HashEntry>& others);

  std::map<int64_t, int64_t> lengths_;
  store::MappedArray<HashEntry> examples_;
  store::MappedArray<HashEntry> prompts_;
  Occurrences duplicates_;
};

}  // namespace burnish::data
