#pragma once

#include <functional>
#include <optional>

#include "burnish/comm/mesh.h"
#include "burnish/hardware/nvml.h"
#include "burnish/objectives/objective.h"
#include "burnish/ops/runtime/profiling.h"

namespace burnish::train {

/// One rank's timing of a step.
struct RankTiming {
  double seconds = 0;
  double communication = 0;  // seconds spent waiting on collectives
  double pipeline = 0;       // seconds spent in the pipeline bubble
  double work = 0;           // forward multiply-adds
  std::array<double, ops::kPhaseNames.size()> phases{};
  bool is_throttled = false;  // its GPU is throttled, and that is not yet reported

  [[nodiscard]] double busy() const { return seconds - communication - pipeline; }
};

/// Finds stragglers: ranks that are slower than their peers for many steps in a row.
class StragglerDetector {
 public:
  /// Takes every rank's timing of one step. Returns one warning for each new straggler.
  std::vector<std::string> add(std::span<const RankTiming> timings, int64_t stages);

 private:
  struct Record {
    int64_t steps = 0;  // consecutive
    double lost = 0;    // seconds
    double seconds = 0;
    bool is_reported = false;
  };
  std::vector<Record> records_;
};

/// Times each step on all ranks, and warns once of each straggler or throttled GPU.
class StepMonitor {
 public:
  using ReadGpuInfo = std::function<hardware::GpuInfo()>;
  /// Empty unless NVML knows the device.
  static ReadGpuInfo reader_for(at::Device device);

  /// NVML is read at most once every `period` seconds.
  StepMonitor(const comm::Mesh& mesh, objectives::Notify notify, ReadGpuInfo read_gpu_info,
              double period = 10);

  /// Collective. Returns the timing metrics for the log, as means over the ranks.
  objectives::Metrics after_step(double seconds, const comm::WaitTimes& waits,
                                 const ops::PhaseTimes& phases);

 private:
  /// Returns the warning if one is due, or an empty string.
  std::string check_throttling(double seconds);

  const comm::Mesh& mesh_;
  objectives::Notify notify_;
  ReadGpuInfo read_gpu_info_;
  double period_;
  double seconds_since_check_ = 0;
  int throttled_checks_ = 0;  // consecutive
  std::array<bool, ops::kPhaseNames.size()> seen_{};
  StragglerDetector stragglers_;
};

}  // namespace burnish::train
