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

/// A reader of users' files, which must take or refuse whatever a folder holds.
struct FuzzTarget {
  std::string name;
  /// Folders that it takes.
  std::function<std::vector<store::Files>()> seeds;
  /// Files or folders of src/, whose quoted words are tried as keys and values.
  std::vector<std::string> sources;
  std::function<void(const store::Path& folder)> read;
};

inline std::ostream& operator<<(std::ostream& out, const FuzzTarget& target) {
  return out << target.name;
}

std::vector<FuzzTarget> fuzz_targets();

store::Files files_in(const store::Path& folder);

/// Makes the JSON inside each binary file a file of its own, so that it can be changed as JSON.
store::Files unsealed(const store::Files& files);
/// Puts it back, and mends the lengths and checksums that would keep a change from the parser.
store::Files sealed(store::Files files);

/// Small random changes to files: to their values if they are JSON, and otherwise to their bytes.
class Mutator {
 public:
  Mutator(uint64_t seed, const std::vector<std::string>& sources);

  size_t below(size_t count) { return random_() % count; }
  /// Keeps a folder's JSON fields, to graft into others.
  void learn(const store::Files& files);
  void change(store::Files& files);
  void change_bytes(std::string& bytes);

 private:
  template <class Items>
  auto& any_of(Items& items) {
    return *std::next(std::begin(items), static_cast<int64_t>(below(std::size(items))));
  }
  int64_t near(int64_t number);
  Json any_value(int depth = 0);
  void change_json(Json& root);

  std::mt19937_64 random_;
  std::vector<std::string> words_;
  std::vector<std::pair<std::string, std::string>> fields_;  // keys, and their values as JSON
};

}  // namespace burnish::testing
