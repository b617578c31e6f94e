#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace burnish::data {

/// Lists of indices.
using Groups = std::vector<std::vector<int64_t>>;

/// Best fit, longest first: each item goes to the bin with the least room that holds it, and among
/// those to the one that came to that room first. No length may exceed the capacity.
Groups pack_best_fit(std::span<const int64_t> lengths, int64_t capacity);

/// Deals items into as few groups as keep within `budget`, of about equal sums, with each group in
/// the items' own order. An item above the budget stands alone.
Groups split_evenly(std::span<const int64_t> lengths, int64_t budget);

}  // namespace burnish::data
