#include "burnish/data/statistics.h"

#include <algorithm>
#include <array>

#include "burnish/core/hash.h"

namespace burnish::data {

using Counted = std::array<int64_t, 2>;  // a length, and the rows that have it

void DatasetSummary::drop(const std::function<std::string()>& describe) {
  constexpr size_t kNamed = 5;
  ++dropped;
  if (first_dropped.size() < kNamed) first_dropped.push_back(describe());
}

void Occurrences::add(int64_t found_row, int64_t other_row) {
  if (count++ > 0 && first <= found_row) return;
  first = found_row;
  duplicate_of = other_row;
}

void DatasetStatistics::add(int64_t row, std::span<const int32_t> tokens, int64_t prompt,
                            int64_t length, std::span<const Image> pictures) {
  ++lengths_[length];
  Hash seen;
  hash_images(seen, pictures);
  examples_.push_back({Hash(seen).add_all(tokens).value(), row});
  if (prompt > 0) prompts_.push_back({seen.add_all(tokens.first(prompt)).value(), row});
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

int64_t DatasetStatistics::quantile(double share) const {
  int64_t so_far = 0;
  for (const auto& [length, count] : lengths_) {
    so_far += count;
    if (static_cast<double>(so_far) >= share * static_cast<double>(examples_.size())) return length;
  }
  return 0;
}

Occurrences DatasetStatistics::intersect(const store::MappedArray<HashEntry>& marks,
                                         const store::MappedArray<HashEntry>& among) {
  Occurrences finding;
  for (int64_t i = 0; i < marks.size(); ++i) {
    if (i > 0 && marks[i] == marks[i - 1]) continue;
    const HashEntry* same = std::ranges::lower_bound(among, marks[i].hash, {}, &HashEntry::hash);
    if (same != among.end() && same->hash == marks[i].hash)
      finding.add(marks[i].example, same->example);
  }
  among.buffer().release();
  return finding;
}

void DatasetStatistics::save(store::SectionWriter& file) const {
  store::MappedArray<Counted> counted;
  for (const auto& [length, count] : lengths_) counted.push_back({length, count});
  file.add("lengths", counted);
  file.add("row_hashes", examples_);
  file.add("prompt_hashes", prompts_);
  file.append("duplicates", std::as_bytes(std::span(&duplicates_, 1)));
}

DatasetStatistics DatasetStatistics::load(const store::SectionReader& file) {
  DatasetStatistics survey;
  for (const auto& [length, count] : file.array<Counted>("lengths"))
    survey.lengths_[length] = count;
  survey.examples_ = file.array<HashEntry>("row_hashes");
  survey.prompts_ = file.array<HashEntry>("prompt_hashes");
  for (const Occurrences& saved : file.array<Occurrences>("duplicates")) survey.duplicates_ = saved;
  return survey;
}

}  // namespace burnish::data
