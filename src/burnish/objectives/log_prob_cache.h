#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "burnish/store/files.h"

namespace burnish::objectives {

/// Per-token log-probabilities of completions, keyed by a hash of everything that they depend on.
class LogProbCache {
 public:
  [[nodiscard]] bool has(uint64_t key) const { return entries_.contains(key); }
  [[nodiscard]] const std::vector<float>& at(uint64_t key) const { return entries_.at(key); }
  void add(uint64_t key, std::span<const float> values) {
    entries_[key].assign(values.begin(), values.end());
  }

  void write(const store::Path& file) const;
  /// Adds a file's entries. A file that is missing, damaged or of another version adds none.
  void read(const store::Path& file);

 private:
  std::map<uint64_t, std::vector<float>> entries_;
};

}  // namespace burnish::objectives
