#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "burnish/core/error.h"
#include "burnish/core/hash.h"
#include "burnish/data/dataset.h"
#include "burnish/data/sampler.h"

namespace burnish::data {
namespace {

std::vector<int64_t> random_lengths(uint64_t seed, int64_t longest) {
  std::vector<int64_t> lengths(1 + Hash().add(seed).value() % 60);
  for (size_t i = 0; i < lengths.size(); ++i) {
    lengths[i] = 1 + static_cast<int64_t>(Hash().add(seed).add(i).value() % longest);
  }
  return lengths;
}

/// Checks that each item is in exactly one group, and returns the groups' sums.
std::vector<int64_t> sums_of(const auto& groups, const std::vector<int64_t>& lengths) {
  std::vector<int> uses(lengths.size());
  std::vector<int64_t> sums;
  for (const auto& group : groups) {
    sums.push_back(0);
    for (const int64_t item : group) {
      ++uses.at(item);
      sums.back() += lengths[item];
    }
  }
  EXPECT_EQ(uses, std::vector<int>(lengths.size(), 1));
  return sums;
}

TEST(Packing, RespectsCapacityAndLeavesNoMergeableBins) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    const auto lengths = random_lengths(seed, 100);
    auto sums = sums_of(pack(lengths, 100, false), lengths);
    std::ranges::sort(sums);
    EXPECT_LE(sums.back(), 100);
    EXPECT_TRUE(sums.size() == 1 || sums[0] + sums[1] > 100);
  }
}

TEST(MicroBatches, StayWithinBudgetUnlessOneDocumentExceedsIt) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    const auto lengths = random_lengths(seed, 150);
    const Groups groups = split_evenly(lengths, 100);
    const auto sums = sums_of(groups, lengths);
    for (size_t i = 0; i < groups.size(); ++i) EXPECT_TRUE(sums[i] <= 100 || groups[i].size() == 1);
  }
  const std::vector<int64_t> lengths{30, 30, 30, 30};
  EXPECT_EQ(sums_of(split_evenly(lengths, 100), lengths), (std::vector<int64_t>{60, 60}));
}

TEST(Batches, HaveNoCrossDocumentTargetsOrAttention) {
  Examples examples;
  examples.add(std::vector{5, 6, 7}, 2);
  examples.add(std::vector{8, 9});
  const Batch batch = Dataset(examples).batch(std::vector<int64_t>{0, 1});
  EXPECT_EQ(batch.positions, (std::vector<int64_t>{0, 1, 2, 0, 1}));
  EXPECT_EQ(batch.targets.hidden_indices, (std::vector<int64_t>{1, 3}));
  EXPECT_EQ(batch.targets.ids, (std::vector<int64_t>{7, 9}));
  EXPECT_EQ(batch.visible.first, (std::vector{0, 1, 2, 3, 4}));
  EXPECT_EQ(batch.visible.end, (std::vector{3, 3, 3, 5, 5}));
  EXPECT_EQ(batch.within_window(2).end, (std::vector{2, 3, 3, 5, 5}));
}

TEST(Datasets, RejectIdsAndLengthsBeyondModelLimits) {
  Examples examples;
  examples.add(std::vector{1, 2, 9});
  const Dataset data(examples);
  EXPECT_NO_THROW(data.check_model_limits(10, 3));
  EXPECT_THROW(data.check_model_limits(9, 3), InputError);
  EXPECT_THROW(data.check_model_limits(10, 2), InputError);
}

TEST(Samplers, YieldEachIndexOncePerEpochFromAnyStep) {
  const SamplerOptions options{.batch_size = 2, .batches_per_step = 2, .seed = 3};
  Sampler sampler(11, options);
  ASSERT_EQ(sampler.steps_per_epoch(), 3);
  std::vector<std::vector<int64_t>> epochs(2);
  for (int64_t step = 0; step < 6; ++step) {
    const auto indices = sampler.indices(step);
    Sampler fresh(11, options);
    EXPECT_TRUE(std::ranges::equal(indices, fresh.indices(step)));
    std::ranges::copy(indices, std::back_inserter(epochs[step / 3]));
  }
  std::vector<int64_t> all(11);
  std::iota(all.begin(), all.end(), 0);
  EXPECT_NE(epochs[0], epochs[1]);
  for (const auto& epoch : epochs) EXPECT_TRUE(std::ranges::is_permutation(epoch, all));
}

}  // namespace
}  // namespace burnish::data
