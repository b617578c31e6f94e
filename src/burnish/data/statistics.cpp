#include "burnish/data/statistics.h"

#include <algorithm>
#include <array>

#include "burnish/core/hash.h"

namespace burnish::data {

using LengthCount = std::array<int64_t, 2>;  // a length, and the number of examples that have it

void DatasetSummary::drop(const std::function<std::string()>& describe) {
  constexpr size_t kMaxDescribed = 5;
  ++dropped;
  if (first_dropped.size() < kMaxDescribed) first_dropped.push_back(describe());
}

void Occurrences::add(int64_t example, int64_t original) {
  if (count++ > 0 && first <= example) return;
  first = example;
  duplicate_of = original;
}

void DatasetStatistics::add(int64_t example, std::span<const int32_t> tokens, int64_t prompt,
                            int64_t length, std::span<const Image> images) {
  ++lengths_[length];
  Hash hash;
  hash_images(hash, images);
  examples_.push_back({Hash(hash).add_all(tokens).value(), example});
  if (prompt > 0) prompts_.push_back({hash.add_all(tokens.first(prompt)).value(), example});
}

void DatasetStatistics::finish() {
  std::sort(examples_.begin(), examples_.end());
  std::sort(prompts_.begin(), prompts_.end());
  for (int64_t i = 1, first = 0; i < examples_.size(); ++i) {
    if (examples_[i].hash != examples_[first].hash) first = i;
    if (i > first && examples_[i].example != examples_[i - 1].example)
      duplicates_.add(examples_[i].example, examples_[first].example);
  }
  examples_.buffer().release();
  prompts_.buffer().release();
}

int64_t DatasetStatistics::quantile(double fraction) const {
  int64_t cumulative = 0;
  for (const auto& [length, count] : lengths_) {
    cumulative += count;
    if (static_cast<double>(cumulative) >= fraction * static_cast<double>(examples_.size()))
      return length;
  }
  return 0;
}

Occurrences DatasetStatistics::intersect(const store::MappedArray<HashEntry>& entries,
                                         const store::MappedArray<HashEntry>& others) {
  Occurrences result;
  for (int64_t i = 0; i < entries.size(); ++i) {
    if (i > 0 && entries[i] == entries[i - 1]) continue;
    const HashEntry* same = std::ranges::lower_bound(others, entries[i].hash, {}, &HashEntry::hash);
    if (same != others.end() && same->hash == entries[i].hash)
      result.add(entries[i].example, same->example);
  }
  others.buffer().release();
  return result;
}

void DatasetStatistics::save(store::SectionWriter& file) const {
  store::MappedArray<LengthCount> counts;
  for (const auto& [length, count] : lengths_) counts.push_back({length, count});
  file.add("lengths", counts);
  file.add("row_hashes", examples_);
  file.add("prompt_hashes", prompts_);
  file.append("duplicates", std::as_bytes(std::span(&duplicates_, 1)));
}

DatasetStatistics DatasetStatistics::load(const store::SectionReader& file) {
  DatasetStatistics result;
  for (const auto& [length, count] : file.array<LengthCount>("lengths"))
    result.lengths_[length] = count;
  result.examples_ = file.array<HashEntry>("row_hashes");
  result.prompts_ = file.array<HashEntry>("prompt_hashes");
  for (const Occurrences& saved : file.array<Occurrences>("duplicates")) result.duplicates_ = saved;
  return result;
}

}  // namespace burnish::data
