#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>

#include "burnish/core/fields.h"
#include "burnish/store/mmap.h"

namespace burnish::data {

/// One example of one source.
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

/// Which of a source's examples are used, and how much they weigh.
struct Subset {
  double weight = 1;
  int64_t first = 0;
  std::optional<int64_t> count;  // by default the rest
  /// With a seed, `first` and `count` are places in a random order of the source. Two portions with
  /// one seed thus split it.
  std::optional<uint64_t> seed;

  static Subset from_fields(const Fields& fields);
};

struct MixSource {
  int64_t size = 0;
  Subset subset;
  std::function<int64_t(int64_t example)> length;  // needed only to weigh by tokens
  /// Whether an example comes from the same row as the one before it, as a split chat's do. A seed
  /// keeps those in one portion, or held-out replies would be trained on as context.
  std::function<bool(int64_t example)> continues_row;
};

enum class MixStrategy : uint8_t {
  kConcatenate,     // every example once; weights play no part
  kFractions,       // each source's first examples, as many as the weights allow with no repeat
  kSample,          // each example comes from a source that is drawn by weight
  kFirstExhausted,  // in turn by weight, until one source has been used up
  kAllExhausted,    // the same until all have, and the others begin again
};

struct MixOptions {
  MixStrategy strategy = MixStrategy::kConcatenate;
  bool by_tokens = false;  // weights are shares of tokens, and not of examples
  int64_t samples = 0;     // for kSample; 0 is as many as the sources have
  uint64_t seed = 0;
  /// If given, it reorders each source before mixing, and then a mixture of several.
  std::function<void(std::span<int64_t>)> shuffle;

  /// From mix_strategy, mix_unit, num_samples_each_epoch and seed.
  static MixOptions from_fields(const Fields& fields);
};

/// An epoch's examples. They depend on the arguments alone, so resuming needs no state.
store::MappedArray<ExampleRef> mix(std::span<const MixSource> sources, const MixOptions& options);

}  // namespace burnish::data
