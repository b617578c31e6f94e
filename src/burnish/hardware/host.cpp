#include "burnish/hardware/host.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <set>
#include <sstream>
#include <thread>

namespace burnish::hardware {
namespace {

namespace fs = std::filesystem;

constexpr std::array<std::string_view, 12> kRelevantFlags{
    "avx2",     "fma",      "avx512f", "avx512_bf16", "avx512_fp16", "amx_tile",
    "amx_bf16", "avx_vnni", "asimd",   "sve",         "sve2",        "bf16"};

/// Calls `take` for each line of the form "key: value".
void read_pairs(const fs::path& file,
                const std::function<void(const std::string&, const std::string&)>& take) {
  std::ifstream stream(file);
  for (std::string line; std::getline(stream, line);) {
    const size_t colon = line.find(':');
    if (colon == std::string::npos || colon == 0) continue;
    const size_t start = std::min(line.find_first_not_of(" \t", colon + 1), line.size());
    take(line.substr(0, line.find_last_not_of(" \t", colon - 1) + 1), line.substr(start));
  }
}

void read_cpus(const fs::path& root, HostInfo& host) {
  std::set<std::pair<std::string, std::string>> cores;
  std::string socket;
  read_pairs(root / "proc/cpuinfo", [&](const std::string& key, const std::string& value) {
    if (key == "processor") ++host.logical_cpus;
    if (key == "model name") host.cpu = value;
    if (key == "physical id") socket = value;
    if (key == "core id") cores.emplace(socket, value);
    if ((key != "flags" && key != "Features") || !host.instruction_sets.empty()) return;
    std::istringstream flags(value);
    for (std::string flag; flags >> flag;) {
      if (std::ranges::count(kRelevantFlags, flag) > 0) host.instruction_sets.push_back(flag);
    }
  });
  if (host.logical_cpus == 0)
    host.logical_cpus = static_cast<int>(std::thread::hardware_concurrency());
  host.cores = cores.empty() ? host.logical_cpus : static_cast<int>(cores.size());
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(root / "sys/devices/system/node", ignored)) {
    if (entry.path().filename().string().starts_with("node")) ++host.numa_nodes;
  }
}

void read_memory(const fs::path& root, HostInfo& host) {
  read_pairs(root / "proc/meminfo", [&](const std::string& key, const std::string& value) {
    const int64_t bytes = std::strtoll(value.c_str(), nullptr, 10) * 1024;
    if (key == "MemTotal") host.memory_bytes = bytes;
    if (key == "MemAvailable") host.available_bytes = bytes;
    if (key == "SwapTotal") host.swapped_bytes += bytes;
    if (key == "SwapFree") host.swapped_bytes -= bytes;
  });
  // The active setting is in brackets.
  std::ifstream choices(root / "sys/kernel/mm/transparent_hugepage/enabled");
  for (std::string word; choices >> word;) {
    if (word.starts_with('[')) host.huge_pages = word.substr(1, word.size() - 2);
  }
}

}  // namespace

HostInfo HostInfo::read(const fs::path& folder, const fs::path& root) {
  HostInfo host{.quota = read_cgroup_limits(root),
                .folder = fs::absolute(folder).lexically_normal()};
  read_cpus(root, host);
  read_memory(root, host);
  std::error_code error;
  if (const fs::space_info space = fs::space(root / "dev/shm", error); !error)
    host.shared_memory_bytes = static_cast<int64_t>(space.capacity);
  fs::path existing = host.folder;
  while (existing.has_relative_path() && !fs::exists(existing, error))
    existing = existing.parent_path();
  if (const fs::space_info space = fs::space(existing, error); !error)
    host.free_disk_bytes = static_cast<int64_t>(space.available);
  return host;
}

bool HostInfo::has(std::string_view instruction_set) const {
  return std::ranges::count(instruction_sets, instruction_set) > 0;
}

}  // namespace burnish::hardware
