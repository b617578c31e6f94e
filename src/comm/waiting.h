#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "burnish/ops/phases.h"

/// The time that a rank stands still for others.
namespace burnish::comm {

enum class Cause : uint8_t { kCommunication, kPipeline };

/// Waits that are over on the host. A GPU may not have come to them yet.
class Waits {
 public:
  /// All since the last call.
  static Waits take();
  [[nodiscard]] double seconds(Cause cause) const;

 private:
  friend class Waiting;
  std::array<ops::Durations, 2> totals_;
};

/// Counts its own lifetime, unless it is inside another or in the background.
class Waiting {
 public:
  Waiting(std::string what, Cause cause, at::Device device);
  ~Waiting();
  Waiting(const Waiting&) = delete;
  Waiting& operator=(const Waiting&) = delete;

  struct Present {
    std::string what;  // empty if the rank is at work
    double seconds = 0;
  };
  /// For any thread to read.
  static Present present();

 private:
  Cause cause_;
  ops::Span span_;
  std::optional<ops::DeviceTimer> timer_;  // if it counts
};

/// Says that the calling thread's waits hold up nothing, and keeps it off the thread pool.
void work_in_background();

}  // namespace burnish::comm
