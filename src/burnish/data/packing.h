#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "burnish/store/mmap.h"

namespace burnish::data {

/// Lists of indices.
using Groups = std::vector<std::vector<int64_t>>;

/// Lists of indices in CSR form, which scales to a whole dataset.
class Bins {
 public:
  store::MappedArray<int64_t> items;
  store::MappedArray<int64_t> ends;  // each bin's end offset in `items`

  class Iterator {
   public:
    using difference_type = int64_t;
    using value_type = std::span<const int64_t>;

    const Bins* bins = nullptr;
    int64_t index = 0;

    value_type operator*() const { return bins->at(index); }
    Iterator& operator++() { return *this = {bins, index + 1}; }
    Iterator operator++(int) { return {bins, index++}; }
    bool operator==(const Iterator&) const = default;
  };

  [[nodiscard]] int64_t size() const { return ends.size(); }
  [[nodiscard]] bool empty() const { return ends.empty(); }
  [[nodiscard]] std::span<const int64_t> at(int64_t bin) const;
  std::span<const int64_t> operator[](int64_t bin) const { return at(bin); }
  [[nodiscard]] Iterator begin() const { return {this, 0}; }
  [[nodiscard]] Iterator end() const { return {this, size()}; }

  /// Closes the current bin, unless it is empty.
  void close_bin();
};

/// Sequence packing by best-fit decreasing (BFD): each item goes to the fullest bin that can hold
/// it, and ties go to the bin that reached that fill first. No length may exceed the capacity.
///
/// With `refine`, if several bins end up under 99% full, a subset-sum search fills each bin as
/// exactly as the remaining items allow. Its result is used if it needs no more bins.
Bins pack(std::span<const int64_t> lengths, int64_t capacity, bool refine);

/// Partitions items into as few groups as stay within `budget`, with balanced sums (the LPT
/// heuristic). Each group keeps the items' order, and an item above the budget is alone in its
/// group. There are at least `min_groups` groups, given enough items.
Groups split_evenly(std::span<const int64_t> lengths, int64_t budget, int64_t min_groups = 0);

}  // namespace burnish::data
