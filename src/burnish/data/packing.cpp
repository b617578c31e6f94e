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

/// Items in a stable sort by decreasing length, with a run for each length.
struct SortedItems {
  struct Run {
    int64_t next = 0;  // in `order`
    int64_t remaining = 0;
  };
  using Runs = std::map<int64_t, Run, std::greater<>>;

  Runs runs;
  store::MappedArray<int64_t> order;

  explicit SortedItems(std::span<const int64_t> lengths) : order(std::ssize(lengths)) {
    for (const int64_t length : lengths) ++runs[length].remaining;
    int64_t end = 0;
    for (auto& [length, run] : runs) run.next = end += run.remaining;
    for (int64_t item = std::ssize(lengths); item-- > 0;) order[--runs[lengths[item]].next] = item;
  }
};

Bins best_fit(const SortedItems& sorted, int64_t capacity) {
  struct Queue {
    int64_t first = 0;
    int64_t last = 0;
  };
  std::map<int64_t, Queue> by_free_space;
  store::MappedArray<int64_t> next_in_queue;  // the next bin in each one's queue
  store::MappedArray<int64_t> bin_at(sorted.order.size());
  Bins bins;
  for (const auto& [length, run] : sorted.runs) {
    for (int64_t at = run.next; at < run.next + run.remaining; ++at) {
      int64_t bin = bins.size();
      int64_t free_space = capacity;
      if (const auto fit = by_free_space.lower_bound(length); fit != by_free_space.end()) {
        free_space = fit->first;
        bin = fit->second.first;
        fit->second.first = next_in_queue[bin];
        if (bin == fit->second.last) by_free_space.erase(fit);
      } else {
        bins.ends.push_back(0);
        next_in_queue.push_back(0);
      }
      bin_at[at] = bin;
      ++bins.ends[bin];
      if (free_space == length) continue;
      const auto [queue, is_new] = by_free_space.try_emplace(free_space - length, Queue{bin, bin});
      if (!is_new) next_in_queue[std::exchange(queue->second.last, bin)] = bin;
    }
  }
  // A counting sort: each count becomes its bin's start offset, and advances to its end offset.
  std::exclusive_scan(bins.ends.begin(), bins.ends.end(), bins.ends.begin(), int64_t{0});
  bins.items.grow_to(bin_at.size());
  for (int64_t at = 0; at < bin_at.size(); ++at)
    bins.items[bins.ends[bin_at[at]]++] = sorted.order[at];
  return bins;
}

/// A bitset of the subset sums, up to a limit, of the lengths added so far.
class SubsetSums {
 public:
  void reset(int64_t limit) {
    limit_ = limit;
    words_.assign(limit / 64 + 1, 0);
    words_[0] = 1;
    last_length_.resize(words_.size() * 64);
  }

  /// Returns whether any sum is new.
  bool add(int64_t length) {
    const int64_t word_shift = length / 64;
    const int64_t bit_shift = length % 64;
    bool any = false;
    for (int64_t word = std::ssize(words_) - 1; word >= word_shift; --word) {
      uint64_t fresh = words_[word - word_shift] << bit_shift;
      if (bit_shift > 0 && word > word_shift)
        fresh |= words_[word - word_shift - 1] >> (64 - bit_shift);
      fresh &= ~words_[word];
      words_[word] |= fresh;
      for (any |= fresh != 0; fresh != 0; fresh &= fresh - 1)
        last_length_[word * 64 + std::countr_zero(fresh)] = length;
    }
    return any;
  }

  [[nodiscard]] bool has(int64_t sum) const { return (words_[sum / 64] >> (sum % 64) & 1) != 0; }
  [[nodiscard]] int64_t words() const { return std::ssize(words_); }

  /// Adds to `counts` the lengths that form the largest sum, preferring those added first.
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

/// Each bin gets the longest remaining item, plus the subset of others that fills it best. The
/// pattern repeats while its lengths last, so the cost depends on the distinct lengths and not on
/// their counts. Returns nullopt once the work budget is spent.
std::optional<Bins> exact_fit(const SortedItems& sorted, int64_t capacity) {
  int64_t work_left = 50'000'000 + 200 * sorted.order.size();
  SortedItems::Runs runs = sorted.runs;
  Bins bins;
  SubsetSums sums;
  while (!runs.empty()) {
    const int64_t longest = runs.begin()->first;
    const int64_t free_space = capacity - longest;
    work_left -= free_space / 8;
    if (work_left < 0) return std::nullopt;
    sums.reset(free_space);
    for (auto run = runs.lower_bound(free_space); run != runs.end() && !sums.has(free_space);
         ++run) {
      int64_t copies = run->second.remaining - (run->first == longest ? 1 : 0);
      do {
        work_left -= sums.words();
        if (work_left < 0) return std::nullopt;
      } while (copies-- > 0 && !sums.has(free_space) && sums.add(run->first));
    }
    std::map<int64_t, int64_t, std::greater<>> pattern{{longest, 1}};
    sums.count_largest(pattern);
    int64_t repeats = sorted.order.size();
    for (const auto& [length, count] : pattern)
      repeats = std::min(repeats, runs[length].remaining / count);
    for (; repeats > 0; --repeats) {
      for (const auto& [length, count] : pattern) {
        SortedItems::Run& run = runs[length];
        for (int64_t i = 0; i < count; ++i) bins.items.push_back(sorted.order[run.next++]);
        run.remaining -= count;
        if (run.remaining == 0) runs.erase(length);
      }
      bins.close_bin();
    }
  }
  return bins;
}

int64_t count_underfilled(const Bins& bins, std::span<const int64_t> lengths, int64_t capacity) {
  return std::ranges::count_if(bins, [&](std::span<const int64_t> bin) {
    int64_t free_space = capacity;
    for (const int64_t item : bin) free_space -= lengths[item];
    return free_space > capacity / 100;
  });
}

}  // namespace

std::span<const int64_t> Bins::at(int64_t bin) const {
  const int64_t end = ends.at(bin);
  const int64_t first = bin == 0 ? 0 : ends[bin - 1];
  expect(0 <= first && first <= end && end <= items.size(),
         "Bins: bin {} has offsets outside its items", bin);
  return {items.begin() + first, items.begin() + end};
}

void Bins::close_bin() {
  if (items.size() > (empty() ? 0 : ends.end()[-1])) ends.push_back(items.size());
}

Bins pack(std::span<const int64_t> lengths, int64_t capacity, bool refine) {
  if (lengths.empty()) return {};
  const SortedItems sorted(lengths);
  const int64_t longest = sorted.runs.begin()->first;
  expect(longest <= capacity, "pack: the length {} exceeds the capacity {}", longest, capacity);
  Bins bins = best_fit(sorted, capacity);
  const int64_t underfilled = refine ? count_underfilled(bins, lengths, capacity) : 0;
  if (underfilled <= 1) return bins;
  std::optional<Bins> exact = exact_fit(sorted, capacity);
  const bool is_better =
      exact && std::pair(exact->size(), count_underfilled(*exact, lengths, capacity)) <
                   std::pair(bins.size(), underfilled);
  return is_better ? *std::move(exact) : std::move(bins);
}

Groups split_evenly(std::span<const int64_t> lengths, int64_t budget, int64_t min_groups) {
  int64_t total = 0;
  for (const int64_t length : lengths) total += std::min(length, budget);
  const store::MappedArray<int64_t> order = SortedItems(lengths).order;
  for (int64_t count = std::max((total + budget - 1) / budget, min_groups);;
       count += 1 + count / 16) {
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
