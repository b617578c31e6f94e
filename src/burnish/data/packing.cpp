#include "burnish/data/packing.h"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>
#include <optional>
#include <utility>

#include "burnish/core/error.h"

namespace burnish::data {
namespace {

/// Items sorted by length, longest first, and otherwise in their own order.
struct Stock {
  struct Run {
    int64_t next = 0;  // in `order`
    int64_t left = 0;
  };
  using Runs = std::map<int64_t, Run, std::greater<>>;

  Runs runs;
  store::MappedArray<int64_t> order;

  explicit Stock(std::span<const int64_t> lengths) : order(std::ssize(lengths)) {
    for (const int64_t length : lengths) ++runs[length].left;
    int64_t end = 0;
    for (auto& [length, run] : runs) run.next = end += run.left;
    for (int64_t item = std::ssize(lengths); item-- > 0;) order[--runs[lengths[item]].next] = item;
  }
};

Bins best_fit(const Stock& stock, int64_t capacity) {
  struct Queue {
    int64_t first = 0;
    int64_t last = 0;
  };
  std::map<int64_t, Queue> by_room;
  store::MappedArray<int64_t> behind;  // the next bin in each one's queue
  store::MappedArray<int64_t> bin_at(stock.order.size());
  Bins bins;
  for (const auto& [length, run] : stock.runs) {
    for (int64_t at = run.next; at < run.next + run.left; ++at) {
      int64_t bin = bins.size();
      int64_t room = capacity;
      if (const auto fit = by_room.lower_bound(length); fit != by_room.end()) {
        room = fit->first;
        bin = fit->second.first;
        fit->second.first = behind[bin];
        if (bin == fit->second.last) by_room.erase(fit);
      } else {
        bins.ends.push_back(0);
        behind.push_back(0);
      }
      bin_at[at] = bin;
      ++bins.ends[bin];
      if (room == length) continue;
      const auto [queue, is_new] = by_room.try_emplace(room - length, Queue{bin, bin});
      if (!is_new) behind[std::exchange(queue->second.last, bin)] = bin;
    }
  }
  // Each count becomes its bin's start, and moves to its end as the items come.
  std::exclusive_scan(bins.ends.begin(), bins.ends.end(), bins.ends.begin(), int64_t{0});
  bins.items.grow_to(bin_at.size());
  for (int64_t at = 0; at < bin_at.size(); ++at)
    bins.items[bins.ends[bin_at[at]]++] = stock.order[at];
  return bins;
}

/// The sums up to a limit that some of the lengths added so far make, as a set of bits.
class Sums {
 public:
  void reset(int64_t limit) {
    limit_ = limit;
    words_.assign(limit / 64 + 1, 0);
    words_[0] = 1;
    last_length_.resize(words_.size() * 64);
  }

  /// Returns whether any sum is new.
  bool add(int64_t length) {
    const int64_t whole = length / 64;
    const int64_t rest = length % 64;
    bool any = false;
    for (int64_t word = std::ssize(words_) - 1; word >= whole; --word) {
      uint64_t fresh = words_[word - whole] << rest;
      if (rest > 0 && word > whole) fresh |= words_[word - whole - 1] >> (64 - rest);
      fresh &= ~words_[word];
      words_[word] |= fresh;
      for (any |= fresh != 0; fresh != 0; fresh &= fresh - 1)
        last_length_[word * 64 + std::countr_zero(fresh)] = length;
    }
    return any;
  }

  [[nodiscard]] bool has(int64_t sum) const { return (words_[sum / 64] >> (sum % 64) & 1) != 0; }
  [[nodiscard]] int64_t words() const { return std::ssize(words_); }

  /// Counts the lengths that make the largest sum. They are among the first that could.
  void count_largest(std::map<int64_t, int64_t, std::greater<>>& counts) const {
    int64_t sum = limit_;
    while (!has(sum)) --sum;
    for (; sum > 0; sum -= last_length_[sum]) ++counts[last_length_[sum]];
  }

 private:
  int64_t limit_ = 0;
  std::vector<uint64_t> words_;
  std::vector<int64_t> last_length_;
};

/// Each bin gets the longest item left, and the longest others that fill it best. Such a pattern is
/// repeated while its lengths last, so the search depends on the lengths and not on their counts.
/// Gives nothing if the search is too long.
std::optional<Bins> exact_fit(const Stock& stock, int64_t capacity) {
  int64_t work_left = 50'000'000 + 200 * stock.order.size();
  Stock::Runs runs = stock.runs;
  Bins bins;
  Sums sums;
  while (!runs.empty()) {
    const int64_t longest = runs.begin()->first;
    const int64_t room = capacity - longest;
    work_left -= room / 8;
    if (work_left < 0) return std::nullopt;
    sums.reset(room);
    for (auto run = runs.lower_bound(room); run != runs.end() && !sums.has(room); ++run) {
      int64_t copies = run->second.left - (run->first == longest ? 1 : 0);
      do {
        work_left -= sums.words();
        if (work_left < 0) return std::nullopt;
      } while (copies-- > 0 && !sums.has(room) && sums.add(run->first));
    }
    std::map<int64_t, int64_t, std::greater<>> pattern{{longest, 1}};
    sums.count_largest(pattern);
    int64_t repeats = stock.order.size();
    for (const auto& [length, count] : pattern)
      repeats = std::min(repeats, runs[length].left / count);
    for (; repeats > 0; --repeats) {
      for (const auto& [length, count] : pattern) {
        Stock::Run& run = runs[length];
        for (int64_t i = 0; i < count; ++i) bins.items.push_back(stock.order[run.next++]);
        run.left -= count;
        if (run.left == 0) runs.erase(length);
      }
      bins.close_bin();
    }
  }
  return bins;
}

int64_t count_loose(const Bins& bins, std::span<const int64_t> lengths, int64_t capacity) {
  return std::ranges::count_if(bins, [&](std::span<const int64_t> bin) {
    int64_t room = capacity;
    for (const int64_t item : bin) room -= lengths[item];
    return room > capacity / 100;
  });
}

}  // namespace

std::span<const int64_t> Bins::at(int64_t bin) const {
  const int64_t end = ends.at(bin);
  const int64_t first = bin == 0 ? 0 : ends[bin - 1];
  expect(0 <= first && first <= end && end <= items.size(), "Bins: {} lies outside its items", bin);
  return {items.begin() + first, items.begin() + end};
}

void Bins::close_bin() {
  if (items.size() > (empty() ? 0 : ends.end()[-1])) ends.push_back(items.size());
}

Bins pack(std::span<const int64_t> lengths, int64_t capacity, bool tighten) {
  if (lengths.empty()) return {};
  const Stock stock(lengths);
  const int64_t longest = stock.runs.begin()->first;
  expect(longest <= capacity, "pack: {} exceeds {}", longest, capacity);
  Bins bins = best_fit(stock, capacity);
  const int64_t loose = tighten ? count_loose(bins, lengths, capacity) : 0;
  if (loose <= 1) return bins;
  std::optional<Bins> exact = exact_fit(stock, capacity);
  const bool is_better = exact && std::pair(exact->size(), count_loose(*exact, lengths, capacity)) <
                                      std::pair(bins.size(), loose);
  return is_better ? *std::move(exact) : std::move(bins);
}

Groups split_evenly(std::span<const int64_t> lengths, int64_t budget, int64_t least) {
  int64_t total = 0;
  for (const int64_t length : lengths) total += std::min(length, budget);
  const store::MappedArray<int64_t> order = Stock(lengths).order;
  for (int64_t count = std::max((total + budget - 1) / budget, least);; count += 1 + count / 16) {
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
