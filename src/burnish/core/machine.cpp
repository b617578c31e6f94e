#include "burnish/core/machine.h"

#include <ATen/Parallel.h>
#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <sstream>
#include <string>
#include <vector>

namespace burnish {
namespace {

namespace fs = std::filesystem;

/// Reads a file's leading integer. Returns nothing for "max" and -1, which mean no limit.
std::optional<int64_t> read_limit(const fs::path& file) {
  int64_t value = 0;
  if (std::ifstream(file) >> value && value > 0) return value;
  return std::nullopt;
}

template <class T>
void tighten(std::optional<T>& limit, T value) {
  limit = std::min(limit.value_or(value), value);
}

void read_group(const fs::path& folder, CgroupLimits& limits) {
  double time = 0;
  double period = 0;
  if (std::ifstream(folder / "cpu.max") >> time >> period && period > 0) {
    tighten(limits.cpus, time / period);
  }
  const auto v1_time = read_limit(folder / "cpu.cfs_quota_us");
  const auto v1_period = read_limit(folder / "cpu.cfs_period_us");
  if (v1_time && v1_period) {
    tighten(limits.cpus, static_cast<double>(*v1_time) / static_cast<double>(*v1_period));
  }
  for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
    if (const auto bytes = read_limit(folder / name)) tighten(limits.memory_bytes, *bytes);
  }
}

/// Candidate mount points of a cgroup v1 hierarchy. The folder for "cpu,cpuacct" may list the
/// controllers in either order, or name only one.
std::vector<std::string> mount_names(const std::string& controllers) {
  std::vector<std::string> names{controllers};
  std::istringstream list(controllers);
  for (std::string name; std::getline(list, name, ',');) {
    if (name != controllers) names.push_back(name);
    if (name == "cpu") names.insert(names.end(), {"cpu,cpuacct", "cpuacct,cpu"});
  }
  return names;
}

/// A line of /proc/self/status, which counts in KiB.
std::optional<int64_t> status_bytes(const std::string& key) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(key)) return std::stoll(line.substr(key.size())) * 1024;
  }
  return std::nullopt;
}

}  // namespace

CgroupLimits read_cgroup_limits(const fs::path& root) {
  CgroupLimits limits;
  std::ifstream groups(root / "proc/self/cgroup");
  // Each line is "id:controllers:path", and v2 names no controllers.
  for (std::string line; std::getline(groups, line);) {
    const size_t first = line.find(':');
    const size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    for (const std::string& mount : mount_names(line.substr(first + 1, second - first - 1))) {
      fs::path folder = root / "sys/fs/cgroup" / mount;
      read_group(folder, limits);
      for (const auto& part : fs::path(line.substr(second + 1)).relative_path()) {
        folder /= part;
        read_group(folder, limits);
      }
    }
  }
  return limits;
}

int clamp_threads(int threads, const CgroupLimits& limits) {
  return limits.cpus ? std::clamp(static_cast<int>(*limits.cpus), 1, threads) : threads;
}

void limit_threads() {
  static std::once_flag once;
  std::call_once(once, [] {
    if (std::getenv("OMP_NUM_THREADS") != nullptr) return;
    int threads = at::get_num_threads();
#ifdef __linux__
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
      threads = std::min(threads, CPU_COUNT(&allowed));
    }
#endif
    threads = clamp_threads(threads, read_cgroup_limits());
    if (threads != at::get_num_threads()) at::set_num_threads(threads);
  });
}

int64_t memory_limit_bytes() {
  const int64_t physical = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  return std::min(physical, read_cgroup_limits().memory_bytes.value_or(physical));
}

int64_t resident_bytes() { return status_bytes("VmRSS:").value_or(peak_resident_bytes()); }

int64_t peak_resident_bytes() {
  // On Linux, getrusage would also count the peak of the process that started this one.
  if (const auto bytes = status_bytes("VmHWM:")) return *bytes;
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss;  // in bytes on macOS
}

}  // namespace burnish
