#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace burnish {

/// The limits that the process's cgroups set, if any.
struct CgroupLimits {
  std::optional<double> cpus;
  std::optional<int64_t> memory_bytes;
};

/// Reads the tightest limits of cgroup v1 and v2 from the `proc` and `sys` folders under `root`.
CgroupLimits read_cgroup_limits(const std::filesystem::path& root = "/");

/// Clamps a thread count to the CPU quota. Extra threads would waste it spinning at barriers.
int clamp_threads(int threads, const CgroupLimits& limits);

/// Lowers torch's thread count to the CPU affinity and quota, unless OMP_NUM_THREADS is set.
/// Only the first call has an effect.
void limit_threads();

/// The machine's memory, or the container's if that is less.
int64_t memory_limit_bytes();
int64_t resident_bytes();
int64_t peak_resident_bytes();

}  // namespace burnish
