#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "burnish/core/machine.h"

namespace burnish::hardware {

/// What Linux reports about the machine. Unreported fields stay zero or empty.
struct HostInfo {
  std::string cpu;
  std::vector<std::string> instruction_sets;  // those that matter to training
  int cores = 0;
  int logical_cpus = 0;
  int numa_nodes = 0;
  CgroupLimits quota;
  int64_t memory_bytes = 0;
  int64_t available_bytes = 0;
  int64_t swapped_bytes = 0;
  std::string huge_pages;  // always, madvise or never
  std::optional<int64_t> shared_memory_bytes;
  std::filesystem::path folder;
  std::optional<int64_t> free_disk_bytes;  // under that folder

  /// From the `proc`, `sys` and `dev` folders under `root`. `folder` need not exist yet.
  static HostInfo read(const std::filesystem::path& folder,
                       const std::filesystem::path& root = "/");
  [[nodiscard]] bool has(std::string_view instruction_set) const;
};

}  // namespace burnish::hardware
