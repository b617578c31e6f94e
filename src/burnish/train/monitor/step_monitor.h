#pragma once

#include <functional>
#include <optional>

#include "burnish/comm/mesh.h"
#include "burnish/hardware/nvml.h"
#include "burnish/objectives/objective.h"
#include "burnish/ops/runtime/profiling.h"

namespace burnish::train {

/// What one rank did in an update.
struct RankTiming {
  double seconds = 0;
  double communication = 0;  // of those, waiting for other ranks
  double pipeline = 0;       // and for other stages
  double work = 0;
  std::array<double, ops::kPhaseNames.size()> phases{};
  bool is_throttled = false;  // its card, which has not been said before

  [[nodiscard]] double busy() const { return seconds - communication - pipeline; }
};

/// Finds the ranks that hold the others up, update after update.
class StragglerDetector {
 public:
  /// Takes every rank's pace. Gives a warning for each rank that is found, and none for it again.
  std::vector<std::string> add(std::span<const RankTiming> paces, int64_t stages);

 private:
  struct Record {
    int64_t updates = 0;  // in a row
    double lost = 0;      // seconds
    double seconds = 0;
    bool is_told = false;
  };
  std::vector<Record> records_;
};

/// Times each update on all ranks, and warns once of a rank that lags or whose card is slowed.
class StepMonitor {
 public:
  using ReadGpuInfo = std::function<doctor::GpuInfo()>;
  /// Empty unless NVML knows the device.
  static ReadGpuInfo reader_for(at::Device device);

  /// The card is read at most once in `period` seconds.
  StepMonitor(const comm::Mesh& mesh, objectives::Notify notify, ReadGpuInfo read_card,
              double period = 10);

  /// Every rank must call it. Gives the figures for the log, which are means over the ranks.
  objectives::Metrics after_step(double seconds, const comm::WaitTimes& waits,
                                 const ops::PhaseTimes& phases);

 private:
  /// The warning, if one is due now.
  std::string check_throttling(double seconds);

  const comm::Mesh& mesh_;
  objectives::Notify notify_;
  ReadGpuInfo read_gpu_info_;
  double period_;
  double seconds_since_check_ = 0;
  int throttled_checks_ = 0;  // in a row
  std::array<bool, ops::kPhaseNames.size()> seen_{};
  StragglerDetector stragglers_;
};

}  // namespace burnish::train
