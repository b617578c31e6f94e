#pragma once

#include <array>
#include <memory>
#include <string_view>

#include "burnish/ops/runtime/device.h"

namespace at {
struct RecordFunction;
}

/// Profiler ranges, and the time of each phase of a step.
namespace burnish::ops {

/// A named range in torch.profiler's trace. It is nearly free while the profiler is off.
class ProfilerRange {
 public:
  /// A non-negative `number` is appended to the name.
  explicit ProfilerRange(std::string_view name, int64_t number = -1);

 private:
  std::shared_ptr<at::RecordFunction> record_;
};

/// A sum of timers that have ended on the host, but may still be pending on a GPU.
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
  double forward_macs = 0;  // the multiply-adds of all forward passes

  /// Returns and resets the calling thread's totals.
  static PhaseTimes take();
  static void add_forward_macs(double macs);
};

/// Adds its lifetime to a phase, unless it is nested in another PhaseTimer.
class PhaseTimer {
 public:
  PhaseTimer(Phase phase, at::Device device);
  ~PhaseTimer();
  PhaseTimer(const PhaseTimer&) = delete;
  PhaseTimer& operator=(const PhaseTimer&) = delete;

 private:
  Phase phase_;
  ProfilerRange range_;
  std::optional<DeviceTimer> timer_;
};

}  // namespace burnish::ops
