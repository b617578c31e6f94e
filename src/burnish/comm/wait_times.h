#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "burnish/ops/runtime/profiling.h"

/// The time that a rank stands still for others.
namespace burnish::comm {

enum class WaitCause : uint8_t { kCommunication, kPipeline };

/// Waits that are over on the host. A GPU may not have come to them yet.
class WaitTimes {
 public:
  /// All since the last call.
  static WaitTimes take();
  [[nodiscard]] double seconds(WaitCause cause) const;

 private:
  friend class WaitScope;
  std::array<ops::Durations, 2> totals_;
};

/// Counts its own lifetime, unless it is inside another or in the background.
class WaitScope {
 public:
  WaitScope(std::string what, WaitCause cause, at::Device device);
  ~WaitScope();
  WaitScope(const WaitScope&) = delete;
  WaitScope& operator=(const WaitScope&) = delete;

  struct Status {
    std::string what;  // empty if the rank is at work
    double seconds = 0;
  };
  /// For any thread to read.
  static Status current();

 private:
  WaitCause cause_;
  ops::ProfilerRange span_;
  std::optional<ops::DeviceTimer> timer_;  // if it counts
};

/// Says that the calling thread's waits hold up nothing, and keeps it off the thread pool.
void mark_background_thread();

}  // namespace burnish::comm
