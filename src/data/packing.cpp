#include "burnish/data/packing.h"

#include <algorithm>
#include <deque>
#include <map>
#include <numeric>

#include "burnish/core/error.h"

namespace burnish::data {
namespace {

std::vector<int64_t> longest_first(std::span<const int64_t> lengths) {
  std::vector<int64_t> order(lengths.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int64_t a, int64_t b) { return lengths[a] > lengths[b]; });
  return order;
}

}  // namespace

Groups pack_best_fit(std::span<const int64_t> lengths, int64_t capacity) {
  Groups bins;
  std::map<int64_t, std::deque<size_t>> bins_by_room;
  for (const int64_t item : longest_first(lengths)) {
    expect(lengths[item] <= capacity, "pack_best_fit: {} exceeds {}", lengths[item], capacity);
    size_t bin = bins.size();
    int64_t room = capacity;
    if (const auto fit = bins_by_room.lower_bound(lengths[item]); fit != bins_by_room.end()) {
      room = fit->first;
      bin = fit->second.front();
      fit->second.pop_front();
      if (fit->second.empty()) bins_by_room.erase(fit);
    } else {
      bins.emplace_back();
    }
    bins[bin].push_back(item);
    if (room > lengths[item]) bins_by_room[room - lengths[item]].push_back(bin);
  }
  return bins;
}

Groups split_evenly(std::span<const int64_t> lengths, int64_t budget) {
  int64_t total = 0;
  for (const int64_t length : lengths) total += std::min(length, budget);
  const std::vector<int64_t> order = longest_first(lengths);
  for (int64_t count = (total + budget - 1) / budget;; count += 1 + count / 16) {
    Groups groups(count);
    std::multimap<int64_t, int64_t> by_sum;
    for (int64_t group = 0; group < count; ++group) by_sum.emplace(0, group);
    const bool fits = std::ranges::all_of(order, [&](int64_t item) {
      if (by_sum.empty()) return false;
      const auto [sum, group] = *by_sum.begin();
      by_sum.erase(by_sum.begin());
      by_sum.emplace(sum + lengths[item], group);
      groups[group].push_back(item);
      return sum == 0 || sum + lengths[item] <= budget;
    });
    if (!fits) continue;
    std::erase_if(groups, [](const auto& group) { return group.empty(); });
    for (auto& group : groups) std::ranges::sort(group);
    return groups;
  }
}

}  // namespace burnish::data
