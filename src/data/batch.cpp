#include "burnish/data/batch.h"

#include <algorithm>

namespace burnish::data {

void Batch::append(std::span<const int32_t> document) { append(document, 0, size()); }

void Batch::append(std::span<const int32_t> next, int64_t cached, int64_t first_slot) {
  const int64_t start = size();
  const int64_t length = cached + std::ssize(next);
  tokens.insert(tokens.end(), next.begin(), next.end());
  lengths.resize(tokens.size(), length);
  // Slots that no document of this batch uses keep an empty interval.
  visible.first.resize(first_slot);
  visible.end.resize(first_slot);
  key_positions.resize(first_slot);
  for (int64_t position = 0; position < length; ++position) {
    if (position >= cached) positions.push_back(position);
    visible.first.push_back(static_cast<int32_t>(start + std::max<int64_t>(position - cached, 0)));
    visible.end.push_back(static_cast<int32_t>(size()));
    key_positions.push_back(position);
  }
}

Intervals Batch::within_window(int64_t window) const {
  Intervals narrowed = visible;
  for (size_t key = 0; key < key_positions.size(); ++key) {
    const int64_t first = visible.first[key];
    if (first >= visible.end[key]) continue;
    const int64_t reach = key_positions[key] + window - positions[first];
    narrowed.end[key] =
        static_cast<int32_t>(std::clamp<int64_t>(first + reach, first, visible.end[key]));
  }
  return narrowed;
}

}  // namespace burnish::data
