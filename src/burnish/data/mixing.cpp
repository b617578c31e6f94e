#include "burnish/data/mixing.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <queue>
#include <vector>

#include "burnish/core/hash.h"

namespace burnish::data {
namespace {

constexpr double kMaxExamples = 1e10;

void permute(std::span<int64_t> items, Hash key) {
  for (size_t last = items.size(); last > 1; --last)
    std::swap(items[last - 1], items[Hash(key).add(last).value() % last]);
}

store::MappedArray<int64_t> examples_of(const MixSource& source) {
  const auto& [weight, first, requested, seed] = source.subset;
  const int64_t count = requested.value_or(source.size - first);
  expect(first >= 0 && count >= 0 && count <= source.size - first,
         "mix: expected {} examples from index {}, but the source has {}", count, first,
         source.size);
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

/// The read position in a non-empty source with a non-zero weight.
struct SourceCursor {
  size_t number = 0;
  store::MappedArray<int64_t> examples;
  double proportion = 0;
  std::function<int64_t(int64_t)> length;  // unset if each example costs 1
  double total = 0;                        // cost of all examples
  int64_t taken = 0;
  double used = 0;

  [[nodiscard]] int64_t next() const { return examples[taken % examples.size()]; }
  [[nodiscard]] double cost(int64_t example) const {
    return length ? static_cast<double>(std::max<int64_t>(length(example), 1)) : 1;
  }
  /// The size of the mixture after one pass over this source.
  [[nodiscard]] double exhausted_at() const { return total / proportion; }
  /// Examples per unit of mixture size.
  [[nodiscard]] double rate() const {
    return static_cast<double>(examples.size()) / exhausted_at();
  }
  /// The ideal position in the mixture of the next example's midpoint.
  [[nodiscard]] double next_position() const { return (used + cost(next()) / 2) / proportion; }

  ExampleRef take() {
    const int64_t example = next();
    used += cost(example);
    ++taken;
    return ExampleRef::of(number, example);
  }
};

std::vector<SourceCursor> make_cursors(std::span<const MixSource> sources,
                                       const MixOptions& options) {
  require(sources.size() < (size_t{1} << (64 - ExampleRef::kExampleBits)),
          "{} sources are too many. Group some of them in a folder.", sources.size());
  std::vector<SourceCursor> cursors;
  double weights = 0;
  for (size_t number = 0; number < sources.size(); ++number) {
    const MixSource& source = sources[number];
    const double weight = options.strategy == MixStrategy::kConcatenate ? 1 : source.subset.weight;
    require(weight >= 0 && std::isfinite(weight), "A source's weight is {}. Make it 0 or more.",
            weight);
    SourceCursor cursor{number, examples_of(source), weight,
                        options.by_tokens ? source.length : nullptr};
    if (weight == 0 || cursor.examples.empty()) continue;
    if (options.shuffle) options.shuffle(cursor.examples);
    for (const int64_t example : cursor.examples) cursor.total += cursor.cost(example);
    weights += weight;
    cursors.push_back(std::move(cursor));
  }
  for (SourceCursor& cursor : cursors) cursor.proportion /= weights;
  return cursors;
}

double examples_per_unit(const std::vector<SourceCursor>& cursors) {
  double sum = 0;
  for (const SourceCursor& cursor : cursors) sum += cursor.rate();
  return sum;
}

void sample(std::vector<SourceCursor>& cursors, const MixOptions& options,
            store::MappedArray<ExampleRef>& refs) {
  std::vector<double> bounds;
  int64_t all = 0;
  for (const SourceCursor& cursor : cursors) {
    bounds.push_back((bounds.empty() ? 0 : bounds.back()) + cursor.rate());
    all += cursor.examples.size();
  }
  for (int64_t draw = 0; draw < (options.samples > 0 ? options.samples : all); ++draw) {
    const double point = Hash().add(options.seed).add(draw).uniform() * bounds.back();
    SourceCursor& cursor =
        cursors[std::upper_bound(bounds.begin(), bounds.end() - 1, point) - bounds.begin()];
    // Sampling is without replacement within each pass over a source.
    if (cursor.taken % cursor.examples.size() == 0)
      permute(cursor.examples, Hash().add(options.seed).add(cursor.number).add(cursor.taken));
    refs.push_back(cursor.take());
  }
}

void interleave(std::vector<SourceCursor>& cursors, double end,
                store::MappedArray<ExampleRef>& refs) {
  using QueueEntry = std::pair<double, size_t>;
  std::priority_queue<QueueEntry, std::vector<QueueEntry>, std::greater<>> queue;
  for (size_t i = 0; i < cursors.size(); ++i) queue.emplace(cursors[i].next_position(), i);
  while (queue.top().first < end) {
    const size_t i = queue.top().second;
    queue.pop();
    refs.push_back(cursors[i].take());
    queue.emplace(cursors[i].next_position(), i);
  }
}

}  // namespace

Subset Subset::from_fields(const Fields& fields) {
  Subset subset{fields.non_negative("weight", 1), fields.get<int64_t>("first", 0),
                fields.find<int64_t>("count"), fields.find<int64_t>("seed")};
  fields.reject_unknown();
  return subset;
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
  std::vector<SourceCursor> cursors = make_cursors(sources, options);
  store::MappedArray<ExampleRef> refs;
  if (cursors.empty()) return refs;
  const auto [shortest, longest] =
      std::ranges::minmax_element(cursors, {}, &SourceCursor::exhausted_at);
  const SourceCursor& last = *(options.strategy == MixStrategy::kAllExhausted ? longest : shortest);
  const double end = last.exhausted_at();
  require(end * examples_per_unit(cursors) < kMaxExamples,
          "With these weights, exhausting source {} takes {:.2g} examples. Raise its weight, or "
          "use another mix_strategy.",
          last.number + 1, end * examples_per_unit(cursors));

  if (options.strategy == MixStrategy::kSample) {
    sample(cursors, options, refs);
  } else if (options.strategy == MixStrategy::kConcatenate ||
             options.strategy == MixStrategy::kFractions) {
    const bool take_all = options.strategy == MixStrategy::kConcatenate;
    for (SourceCursor& cursor : cursors) {
      const double wanted = take_all ? cursor.total : std::nearbyint(cursor.proportion * end);
      while (cursor.used < std::min(wanted, cursor.total)) refs.push_back(cursor.take());
    }
  } else {
    interleave(cursors, end, refs);
  }
  if (options.shuffle && cursors.size() > 1)
    options.shuffle({reinterpret_cast<int64_t*>(refs.begin()), static_cast<size_t>(refs.size())});
  return refs;
}

}  // namespace burnish::data
