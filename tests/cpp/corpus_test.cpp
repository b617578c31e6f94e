#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "burnish/core/hash.h"
#include "burnish/data/mixing.h"
#include "burnish/data/packing.h"
#include "burnish/store/section_file.h"
#include "scratch_folder.h"

namespace burnish::data {
namespace {

store::MappedArray<int64_t> squares(int64_t count) {
  store::MappedArray<int64_t> array;
  for (int64_t i = 0; i < count; ++i) array.push_back(i * i);
  return array;
}

TEST(MappedArray, KeepsItemsAfterSpillingToFileAndReleasingPages) {
  auto array = squares(300'000);
  array.buffer().release();
  array.grow_to(300'001);
  int64_t wrong = 0;
  for (int64_t i = 0; i < 300'000; ++i) wrong += array[i] == i * i ? 0 : 1;
  EXPECT_EQ(wrong, 0);
  EXPECT_EQ(array.at(300'000), 0);
}

TEST(SectionReader, RoundTripsAndRejectsEveryTruncation) {
  const testing::ScratchFolder folder;
  const auto path = folder.path / "a";
  store::SectionWriter writer(path);
  writer.add("squares", squares(9));
  writer.commit("test", 1, Json::object());
  EXPECT_TRUE(std::ranges::equal(store::SectionReader(path, "test", 1).array<int64_t>("squares"),
                                 squares(9)));
  EXPECT_THROW(store::SectionReader(path, "other", 1), InputError);
  for (auto size = std::filesystem::file_size(path); size-- > 0;) {
    std::filesystem::resize_file(path, size);
    EXPECT_THROW(store::SectionReader(path, "test", 1), InputError) << size;
  }
}

TEST(Packing, RefinementAddsNoBinAndLosesNoItem) {
  for (uint64_t seed = 0; seed < 8; ++seed) {
    std::vector<int64_t> lengths(3000);
    for (size_t i = 0; i < lengths.size(); ++i)
      lengths[i] = 60 + static_cast<int64_t>(Hash().add(seed).add(i).value() % (40 << seed % 4));
    const Bins bins = pack(lengths, 512, true);
    EXPECT_LE(bins.size(), pack(lengths, 512, false).size());
    std::vector<int> uses(lengths.size());
    for (const auto bin : bins) {
      int64_t sum = 0;
      for (const int64_t item : bin) {
        sum += lengths.at(item);
        ++uses[item];
      }
      EXPECT_LE(sum, 512);
    }
    EXPECT_EQ(uses, std::vector<int>(lengths.size(), 1));
  }
}

TEST(Mixing, InterleavesByWeightUntilAllAreExhausted) {
  const std::vector<MixSource> sources{{.size = 30, .subset = {.weight = 3}},
                                       {.size = 50, .subset = {.weight = 1}}};
  std::array<int64_t, 2> counts{};
  for (const ExampleRef ref : mix(sources, {.strategy = MixStrategy::kAllExhausted})) {
    ++counts.at(ref.source());
    EXPECT_LE(std::abs(counts[0] - 3 * counts[1]), 4);
  }
  EXPECT_EQ(counts[1], 50);
}

}  // namespace
}  // namespace burnish::data
