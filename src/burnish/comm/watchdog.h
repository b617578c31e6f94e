#pragma once

#include <string>

#include "burnish/comm/transport.h"

namespace burnish::comm {

struct WatchdogOptions {
  std::string host;
  double heartbeat_timeout_seconds = 15;   // after which a rank counts as dead
  double deadlock_timeout_seconds = 1800;  // for which all ranks may wait at once
};

/// Tells a dead rank from a slow one. Each rank's thread writes a heartbeat to the store, and reads
/// its neighbour's. A transfer cannot be called off, so when the job has failed and the process
/// does not end by itself, the watch says why and ends it. There is one in a process.
class Watchdog {
 public:
  static void start(Transport& world, const WatchdogOptions& options);
  /// While one lives, this rank needs the others, though a GPU's waits for them cannot be seen.
  struct ActiveScope {
    ActiveScope();
    ~ActiveScope();
    ActiveScope(const ActiveScope&) = delete;
    ActiveScope& operator=(const ActiveScope&) = delete;
  };
  /// This rank is done, and its silence is no fault.
  static void leave();
  /// Tells the others that this rank has failed, and leaves. Returns what to show the user: the
  /// job's first failure, or nothing if another rank on this host has shown it.
  static std::string fail(const std::string& message, int exit_status);
  /// Why a transfer failed, if that can be found out within seconds, and else `symptom`.
  static std::string explain(const std::string& symptom);
};

}  // namespace burnish::comm
