#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <span>

#include "burnish/core/hash.h"
#include "burnish/core/machine.h"
#include "burnish/core/pool.h"
#include "burnish/store/files.h"
#include "scratch_folder.h"

namespace burnish {
namespace {

CgroupLimits limits_of(const store::Files& files) {
  const testing::ScratchFolder root;
  store::write_files(root.path, files);
  return read_cgroup_limits(root.path);
}

TEST(CgroupLimits, TakesTheTightestLimitOfAllAncestors) {
  const CgroupLimits limits = limits_of({{"proc/self/cgroup", "0::/pod/job\n"},
                                         {"sys/fs/cgroup/pod/cpu.max", "200000 100000\n"},
                                         {"sys/fs/cgroup/pod/memory.max", "max\n"},
                                         {"sys/fs/cgroup/pod/job/cpu.max", "max 100000\n"},
                                         {"sys/fs/cgroup/pod/job/memory.max", "4294967296\n"}});
  EXPECT_EQ(clamp_threads(16, limits), 2);
  EXPECT_EQ(limits.memory_bytes, int64_t{4} << 30);
}

TEST(CgroupLimits, ReadsV1InsideAContainer) {
  const CgroupLimits limits =
      limits_of({{"proc/self/cgroup", "4:memory:/docker/a\n2:cpu,cpuacct:/docker/a\n"},
                 {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000\n"},
                 {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n"},
                 {"sys/fs/cgroup/memory/memory.limit_in_bytes", "1000000\n"}});
  EXPECT_EQ(clamp_threads(16, limits), 1);
  EXPECT_EQ(limits.memory_bytes, 1'000'000);
}

TEST(CgroupLimits, FindsV1UnderAnyMountName) {
  for (const std::string controllers : {"cpu,cpuacct", "cpuacct,cpu"}) {
    for (const std::string mount : {"cpu", "cpu,cpuacct", "cpuacct,cpu"}) {
      const std::string group = "sys/fs/cgroup/" + mount + "/job/";
      const CgroupLimits limits = limits_of({{"proc/self/cgroup", "2:" + controllers + ":/job\n"},
                                             {group + "cpu.cfs_quota_us", "300000\n"},
                                             {group + "cpu.cfs_period_us", "100000\n"}});
      EXPECT_EQ(clamp_threads(16, limits), 3) << controllers << " at " << mount;
    }
  }
}

TEST(CgroupLimits, SetNoLimitWhenUnlimited) {
  const CgroupLimits limits = limits_of({{"proc/self/cgroup", "1:cpu:/\n"},
                                         {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n"},
                                         {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"}});
  EXPECT_EQ(clamp_threads(16, limits), 16);
  EXPECT_FALSE(limits.memory_bytes);
}

TEST(Pool, NeverOverlapsBlocksAndKeepsThemThroughATrim) {
  const int64_t before = pool::used_bytes();
  std::vector<std::span<char>> blocks(40);
  for (uint64_t round = 0; round < 600; ++round) {
    const size_t slot = Hash().add(round).value() % blocks.size();
    const auto mark = static_cast<char>(slot + 1);
    std::span<char>& block = blocks[slot];
    if (!block.empty()) {
      ASSERT_TRUE(block.front() == mark &&
                  std::memcmp(block.data(), block.data() + 1, block.size() - 1) == 0);
    }
    pool::release(block.data());
    if (round % 100 == 0) pool::trim();
    const size_t size = 1 + Hash().add(round).add(1).value() % (size_t{1} << (round % 24));
    block = {static_cast<char*>(pool::allocate(size)), size};
    std::memset(block.data(), mark, size);
  }
  for (const auto& block : blocks) pool::release(block.data());
  EXPECT_EQ(pool::used_bytes(), before);
}

TEST(Hash, IsTheSameInEveryRelease) {
  // The first output of SplitMix64 from a zero seed. Checkpoints hold fingerprints made with it.
  EXPECT_EQ(Hash().add(0).value(), 0xe220a8397b1dcdafULL);
}

}  // namespace
}  // namespace burnish
