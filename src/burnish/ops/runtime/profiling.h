#pragma once

#include <array>
#include <memory>
#include <string_view>

#include "burnish/ops/runtime/device.h"

namespace at {
struct RecordFunction;
}

/// Where an update's time goes.
namespace burnish::ops {

/// A named stretch in the trace of torch's profiler. It costs next to nothing while that is off.
class ProfilerRange {
 public:
  /// A `number` that is not negative follows the name.
  explicit ProfilerRange(std::string_view name, int64_t number = -1);

 private:
  std::shared_ptr<at::RecordFunction> record_;
};

/// A sum of times that are over on the host. A GPU may not have come to them yet.
class Durations {
 public:
  void add(DeviceTimer timer);
  [[nodiscard]] double seconds() const;

 private:
  double on_host_ = 0;
  std::vector<DeviceTimer> on_device_;
};

enum class Phase : uint8_t {
  kGeneration,
  kRewards,
  kScoring,
  kForward,
  kHead,
  kBackward,
  kOptimizer
};
constexpr std::array kPhaseNames{"generation", "rewards",  "scoring",  "forward",
                                 "head",       "backward", "optimizer"};

struct PhaseTimes {
  std::array<Durations, kPhaseNames.size()> durations;
  double forward_macs = 0;  // of the passes, in multiply-adds of their forward halves

  /// The calling thread's, since it last took them.
  static PhaseTimes take();
  static void add_forward_macs(double work);
};

/// Counts its own lifetime, unless it is inside another.
class PhaseTimer {
 public:
  PhaseTimer(Phase phase, at::Device device);
  ~PhaseTimer();
  PhaseTimer(const PhaseTimer&) = delete;
  PhaseTimer& operator=(const PhaseTimer&) = delete;

 private:
  Phase phase_;
  ProfilerRange span_;
  std::optional<DeviceTimer> timer_;
};

}  // namespace burnish::ops
