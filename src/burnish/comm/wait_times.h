#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "burnish/ops/runtime/profiling.h"

/// Measures the time that a rank spends blocked on other ranks.
namespace burnish::comm {

enum class WaitCause : uint8_t { kCommunication, kPipeline };

/// Totals of the waits that have ended on the host. A GPU may not have reached them yet.
class WaitTimes {
 public:
  /// Returns the totals since the last call, and resets them.
  static WaitTimes take();
  [[nodiscard]] double seconds(WaitCause cause) const;

 private:
  friend class WaitScope;
  std::array<ops::Durations, 2> totals_;
};

/// Times its own lifetime as a wait, unless it is nested in another or on a background thread.
class WaitScope {
 public:
  WaitScope(std::string what, WaitCause cause, at::Device device);
  ~WaitScope();
  WaitScope(const WaitScope&) = delete;
  WaitScope& operator=(const WaitScope&) = delete;

  struct Status {
    std::string what;  // empty if the rank is not waiting
    double seconds = 0;
  };
  /// What the rank is waiting for now. Thread-safe.
  static Status current();

 private:
  WaitCause cause_;
  ops::ProfilerRange profiler_range_;
  std::optional<ops::DeviceTimer> timer_;  // unset if the scope is not timed
};

/// Excludes the calling thread's waits from the totals, and keeps it off the intra-op thread pool.
void mark_background_thread();

}  // namespace burnish::comm
