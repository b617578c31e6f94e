#pragma once

#include <functional>
#include <ostream>
#include <random>
#include <string>
#include <vector>

#include "burnish/core/fields.h"
#include "burnish/store/files.h"
#include "file_text.h"

namespace burnish::testing {

/// A reader of users' files. It must accept or cleanly reject whatever a folder holds.
struct FuzzTarget {
  std::string name;
  /// The seed corpus: folders that it accepts.
  std::function<std::vector<store::Files>()> seeds;
  /// Files or folders under src/burnish, whose string literals form the dictionary.
  std::vector<std::string> sources;
  std::function<void(const store::Path& folder)> read;
};

inline std::ostream& operator<<(std::ostream& out, const FuzzTarget& target) {
  return out << target.name;
}

std::vector<FuzzTarget> fuzz_targets();

store::Files files_in(const store::Path& folder);

/// Extracts the JSON inside each binary file as a separate file, so that it is mutated as JSON.
store::Files unpacked(const store::Files& files);
/// The inverse. Fixes lengths and checksums, so that mutations reach the parser.
store::Files repacked(store::Files files);

/// Makes small random mutations: to values in JSON files, and to bytes in others.
class Mutator {
 public:
  Mutator(uint64_t seed, const std::vector<std::string>& sources);

  size_t below(size_t count) { return random_() % count; }
  /// Records a folder's JSON fields, to splice into other inputs.
  void record_fields(const store::Files& files);
  void mutate(store::Files& files);
  void mutate_bytes(std::string& bytes);

 private:
  template <class Items>
  auto& any_of(Items& items) {
    return *std::next(std::begin(items), static_cast<int64_t>(below(std::size(items))));
  }
  int64_t near(int64_t number);
  Json any_value(int depth = 0);
  void mutate_json(Json& root);

  std::mt19937_64 random_;
  std::vector<std::string> words_;
  std::vector<std::pair<std::string, std::string>> fields_;  // keys, and their values as JSON
};

}  // namespace burnish::testing
