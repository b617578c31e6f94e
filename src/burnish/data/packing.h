#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "burnish/store/mmap.h"

namespace burnish::data {

/// Lists of indices.
using Groups = std::vector<std::vector<int64_t>>;

/// The same, end to end, for as many as a data set has.
class Bins {
 public:
  store::MappedArray<int64_t> items;
  store::MappedArray<int64_t> ends;  // of each bin's items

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

  /// Ends the bin that the last items went to, if there are any.
  void close_bin();
};

/// Best fit, longest first: each item goes to the bin with the least room that holds it, and among
/// those to the one that came to that room first. No length may exceed the capacity.
/// With `tighten`, if that leaves bins under 99% full, each bin is instead filled as
/// exactly as the items that are left allow, where that takes no more bins.
Bins pack(std::span<const int64_t> lengths, int64_t capacity, bool tighten);

/// Deals items into as few groups as keep within `budget`, of about equal sums, with each group in
/// the items' own order. An item above the budget stands alone. There are at least
/// `least` groups, if there are so many items.
Groups split_evenly(std::span<const int64_t> lengths, int64_t budget, int64_t least = 0);

}  // namespace burnish::data
