#include "burnish/data/mixing.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <queue>
#include <vector>

#include "burnish/core/hash.h"

namespace burnish::data {
namespace {

constexpr double kMostExamples = 1e10;

void permute(std::span<int64_t> items, Hash key) {
  for (size_t last = items.size(); last > 1; --last)
    std::swap(items[last - 1], items[Hash(key).add(last).value() % last]);
}

store::MappedArray<int64_t> examples_of(const MixSource& source) {
  const auto& [weight, first, asked, seed] = source.subset;
  const int64_t count = asked.value_or(source.size - first);
  expect(first >= 0 && count >= 0 && count <= source.size - first,
         "mix: {} examples from {} on are not among {}", count, first, source.size);
  store::MappedArray<int64_t> chosen(seed ? 0 : count);
  std::iota(chosen.begin(), chosen.end(), first);
  if (!seed) return chosen;
  const auto continues = [&](int64_t example) {
    return example < source.size && source.continues_row && source.continues_row(example);
  };
  store::MappedArray<int64_t> row_starts;
  for (int64_t example = 0; example < source.size; ++example) {
    if (example == 0 || !continues(example)) row_starts.push_back(example);
  }
  permute(row_starts, Hash().add(*seed));
  int64_t before = 0;
  for (const int64_t start : row_starts) {
    const bool is_chosen = before >= first && before < first + count;
    for (int64_t example = start; example == start || continues(example); ++example, ++before) {
      if (is_chosen) chosen.push_back(example);
    }
  }
  std::ranges::sort(chosen);
  return chosen;
}

/// A source that has something to give.
struct Supply {
  size_t number = 0;
  store::MappedArray<int64_t> examples;
  double share = 0;
  std::function<int64_t(int64_t)> length;  // unset where each example counts as 1
  double total = 0;                        // of the amounts
  int64_t taken = 0;
  double used = 0;

  [[nodiscard]] int64_t next() const { return examples[taken % examples.size()]; }
  [[nodiscard]] double amount(int64_t example) const {
    return length ? static_cast<double>(std::max<int64_t>(length(example), 1)) : 1;
  }
  /// How large the mixture is once this source has been used once.
  [[nodiscard]] double lasts() const { return total / share; }
  /// Examples for each unit of the mixture.
  [[nodiscard]] double rate() const { return static_cast<double>(examples.size()) / lasts(); }
  /// Where in the mixture the middle of its next example belongs.
  [[nodiscard]] double due() const { return (used + amount(next()) / 2) / share; }

  ExampleRef take() {
    const int64_t example = next();
    used += amount(example);
    ++taken;
    return ExampleRef::of(number, example);
  }
};

std::vector<Supply> supplies_of(std::span<const MixSource> sources, const MixOptions& options) {
  require(sources.size() < (size_t{1} << (64 - ExampleRef::kExampleBits)),
          "{} sources are too many. Join some in a folder.", sources.size());
  std::vector<Supply> supplies;
  double weights = 0;
  for (size_t number = 0; number < sources.size(); ++number) {
    const MixSource& source = sources[number];
    const double weight = options.strategy == MixStrategy::kConcatenate ? 1 : source.subset.weight;
    require(weight >= 0 && std::isfinite(weight), "A source's weight is {}. Make it 0 or more.",
            weight);
    Supply supply{number, examples_of(source), weight, options.by_tokens ? source.length : nullptr};
    if (weight == 0 || supply.examples.empty()) continue;
    if (options.shuffle) options.shuffle(supply.examples);
    for (const int64_t example : supply.examples) supply.total += supply.amount(example);
    weights += weight;
    supplies.push_back(std::move(supply));
  }
  for (Supply& supply : supplies) supply.share /= weights;
  return supplies;
}

double examples_per_unit(const std::vector<Supply>& supplies) {
  double sum = 0;
  for (const Supply& supply : supplies) sum += supply.rate();
  return sum;
}

void sample(std::vector<Supply>& supplies, const MixOptions& options,
            store::MappedArray<ExampleRef>& picks) {
  std::vector<double> bounds;
  int64_t all = 0;
  for (const Supply& supply : supplies) {
    bounds.push_back((bounds.empty() ? 0 : bounds.back()) + supply.rate());
    all += supply.examples.size();
  }
  for (int64_t draw = 0; draw < (options.samples > 0 ? options.samples : all); ++draw) {
    const double point = Hash().add(options.seed).add(draw).uniform() * bounds.back();
    Supply& supply =
        supplies[std::upper_bound(bounds.begin(), bounds.end() - 1, point) - bounds.begin()];
    // No example comes again before all of its source's have come.
    if (supply.taken % supply.examples.size() == 0)
      permute(supply.examples, Hash().add(options.seed).add(supply.number).add(supply.taken));
    picks.push_back(supply.take());
  }
}

void interleave(std::vector<Supply>& supplies, double end, store::MappedArray<ExampleRef>& picks) {
  using Turn = std::pair<double, size_t>;
  std::priority_queue<Turn, std::vector<Turn>, std::greater<>> turns;
  for (size_t i = 0; i < supplies.size(); ++i) turns.emplace(supplies[i].due(), i);
  while (turns.top().first < end) {
    const size_t i = turns.top().second;
    turns.pop();
    picks.push_back(supplies[i].take());
    turns.emplace(supplies[i].due(), i);
  }
}

}  // namespace

Subset Subset::from_fields(const Fields& fields) {
  Subset portion{fields.non_negative("weight", 1), fields.get<int64_t>("first", 0),
                 fields.find<int64_t>("count"), fields.find<int64_t>("seed")};
  fields.reject_unknown();
  return portion;
}

MixOptions MixOptions::from_fields(const Fields& fields) {
  const size_t strategy = fields.choice(
      "mix_strategy", {"concat", "fractions", "sample", "first_exhausted", "all_exhausted"});
  MixOptions options{
      static_cast<MixStrategy>(strategy), fields.choice("mix_unit", {"rows", "tokens"}) == 1,
      fields.has("num_samples_each_epoch") ? fields.size("num_samples_each_epoch") : 0,
      static_cast<uint64_t>(fields.get<int64_t>("seed", 0))};
  fields.reject_unknown();
  return options;
}

store::MappedArray<ExampleRef> mix(std::span<const MixSource> sources, const MixOptions& options) {
  std::vector<Supply> supplies = supplies_of(sources, options);
  store::MappedArray<ExampleRef> picks;
  if (supplies.empty()) return picks;
  const auto [shortest, longest] = std::ranges::minmax_element(supplies, {}, &Supply::lasts);
  const Supply& last = *(options.strategy == MixStrategy::kAllExhausted ? longest : shortest);
  const double end = last.lasts();
  require(end * examples_per_unit(supplies) < kMostExamples,
          "With these weights, using up source {} takes {:.2g} rows. Raise its weight, or mix in "
          "another way.",
          last.number + 1, end * examples_per_unit(supplies));

  if (options.strategy == MixStrategy::kSample) {
    sample(supplies, options, picks);
  } else if (options.strategy == MixStrategy::kConcatenate ||
             options.strategy == MixStrategy::kFractions) {
    const bool whole = options.strategy == MixStrategy::kConcatenate;
    for (Supply& supply : supplies) {
      const double wanted = whole ? supply.total : std::nearbyint(supply.share * end);
      while (supply.used < std::min(wanted, supply.total)) picks.push_back(supply.take());
    }
  } else {
    interleave(supplies, end, picks);
  }
  if (options.shuffle && supplies.size() > 1)
    options.shuffle({reinterpret_cast<int64_t*>(picks.begin()), static_cast<size_t>(picks.size())});
  return picks;
}

}  // namespace burnish::data
