#include "burnish/data/survey.h"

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

void Finding::add(int64_t found_row, int64_t other_row) {
  if (count++ > 0 && row <= found_row) return;
  row = found_row;
  other = other_row;
}

void Survey::add(int64_t row, std::span<const int32_t> tokens, int64_t prompt, int64_t length,
                 std::span<const Picture> pictures) {
  ++lengths_[length];
  Hash seen;
  add_pictures(seen, pictures);
  rows_.push_back({Hash(seen).add_all(tokens).value(), row});
  if (prompt > 0) prompts_.push_back({seen.add_all(tokens.first(prompt)).value(), row});
}

void Survey::finish() {
  std::sort(rows_.begin(), rows_.end());
  std::sort(prompts_.begin(), prompts_.end());
  for (int64_t i = 1, first = 0; i < rows_.size(); ++i) {
    if (rows_[i].hash != rows_[first].hash) first = i;
    if (i > first && rows_[i].row != rows_[i - 1].row)
      duplicates_.add(rows_[i].row, rows_[first].row);
  }
  rows_.buffer().release();
  prompts_.buffer().release();
}

int64_t Survey::quantile(double share) const {
  int64_t so_far = 0;
  for (const auto& [length, count] : lengths_) {
    so_far += count;
    if (static_cast<double>(so_far) >= share * static_cast<double>(rows_.size())) return length;
  }
  return 0;
}

Finding Survey::found(const store::Array<Mark>& marks, const store::Array<Mark>& among) {
  Finding finding;
  for (int64_t i = 0; i < marks.size(); ++i) {
    if (i > 0 && marks[i] == marks[i - 1]) continue;
    const Mark* same = std::ranges::lower_bound(among, marks[i].hash, {}, &Mark::hash);
    if (same != among.end() && same->hash == marks[i].hash) finding.add(marks[i].row, same->row);
  }
  among.buffer().release();
  return finding;
}

void Survey::save(store::SectionWriter& file) const {
  store::Array<Counted> counted;
  for (const auto& [length, count] : lengths_) counted.push_back({length, count});
  file.add("lengths", counted);
  file.add("row_hashes", rows_);
  file.add("prompt_hashes", prompts_);
  file.append("duplicates", std::as_bytes(std::span(&duplicates_, 1)));
}

Survey Survey::load(const store::Sections& file) {
  Survey survey;
  for (const auto& [length, count] : file.array<Counted>("lengths"))
    survey.lengths_[length] = count;
  survey.rows_ = file.array<Mark>("row_hashes");
  survey.prompts_ = file.array<Mark>("prompt_hashes");
  for (const Finding& saved : file.array<Finding>("duplicates")) survey.duplicates_ = saved;
  return survey;
}

}  // namespace burnish::data
