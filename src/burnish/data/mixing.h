#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>

#include "burnish/core/fields.h"
#include "burnish/store/mmap.h"

namespace burnish::data {

/// A source index and an example index, packed into 64 bits.
struct ExampleRef {
  uint64_t bits = 0;

  static constexpr int kExampleBits = 48;
  static ExampleRef of(size_t source, int64_t example) {
    return {uint64_t{source} << kExampleBits | static_cast<uint64_t>(example)};
  }
  [[nodiscard]] size_t source() const { return bits >> kExampleBits; }
  [[nodiscard]] int64_t example() const {
    return static_cast<int64_t>(bits & ((uint64_t{1} << kExampleBits) - 1));
  }
};

/// The examples of a source that are used, and the source's mixing weight.
struct Subset {
  double weight = 1;
  int64_t first = 0;
  std::optional<int64_t> count;  // by default the rest
  /// With a seed, `first` and `count` index a random permutation of the source. Disjoint ranges
  /// with the same seed therefore give a train/test split.
  std::optional<uint64_t> seed;

  static Subset from_fields(const Fields& fields);
};

struct MixSource {
  int64_t size = 0;
  Subset subset;
  std::function<int64_t(int64_t example)> length;  // needed only to weigh by tokens
  /// Whether an example comes from the same row as the one before it, as those of a split chat do.
  /// A seeded subset keeps them together, or held-out replies would leak into training as context.
  std::function<bool(int64_t example)> continues_row;
};

enum class MixStrategy : uint8_t {
  kConcatenate,     // every example once; weights are ignored
  kFractions,       // a prefix of each source, as long as the weights allow without repeats
  kSample,          // each example's source is sampled by weight
  kFirstExhausted,  // weighted interleaving, until one source is exhausted
  kAllExhausted,    // the same until all are; exhausted sources restart
};

struct MixOptions {
  MixStrategy strategy = MixStrategy::kConcatenate;
  bool by_tokens = false;  // weights are proportions of tokens, not of examples
  int64_t samples = 0;     // for kSample; 0 means the sources' total size
  uint64_t seed = 0;
  /// If set, shuffles each source before mixing, and then the mixture if it has several sources.
  std::function<void(std::span<int64_t>)> shuffle;

  /// Reads mix_strategy, mix_unit, num_samples_each_epoch and seed.
  static MixOptions from_fields(const Fields& fields);
};

/// One epoch's examples, in order. A pure function of its arguments, so resuming needs no state.
store::MappedArray<ExampleRef> mix(std::span<const MixSource> sources, const MixOptions& options);

}  // namespace burnish::data
