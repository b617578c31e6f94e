#pragma once

#include <string>

#include "burnish/comm/transport.h"

namespace burnish::comm {

struct WatchdogOptions {
  std::string host;
  double heartbeat_timeout_seconds = 15;   // of silence, before a rank counts as dead
  double deadlock_timeout_seconds = 1800;  // for which all ranks may be waiting at once
};

/// Distinguishes a dead rank from a slow one, which a timeout on collectives cannot. Each rank
/// writes a heartbeat to the rendezvous store, and reads its neighbor's. A collective cannot be
/// canceled, so if the job has failed and the process does not exit, the watchdog prints the cause
/// and ends it. One per process.
class Watchdog {
 public:
  static void start(Transport& world, const WatchdogOptions& options);
  /// Marks a span in which this rank depends on the others, even if no wait is visible on the host.
  struct ActiveScope {
    ActiveScope();
    ~ActiveScope();
    ActiveScope(const ActiveScope&) = delete;
    ActiveScope& operator=(const ActiveScope&) = delete;
  };
  /// Announces a clean exit, so that this rank's silence is not taken for a failure.
  static void leave();
  /// Publishes this rank's failure, and leaves. Returns the message to show: the job's first
  /// failure, or nothing if another rank on this host has shown it.
  static std::string fail(const std::string& message, int exit_status);
  /// The root cause of a failed transfer if it is found within seconds, or else `symptom`.
  static std::string explain(const std::string& symptom);
};

}  // namespace burnish::comm
