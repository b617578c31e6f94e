#pragma once

#include <functional>
#include <optional>

#include "burnish/comm/mesh.h"
#include "burnish/doctor/cards.h"
#include "burnish/objectives/objective.h"
#include "burnish/ops/phases.h"

namespace burnish::train {

/// What one rank did in an update.
struct Pace {
  double seconds = 0;
  double communication = 0;  // of those, waiting for other ranks
  double pipeline = 0;       // and for other stages
  double work = 0;
  std::array<double, ops::kPhaseNames.size()> phases{};
  bool is_slowed = false;  // its card, which has not been said before

  [[nodiscard]] double busy() const { return seconds - communication - pipeline; }
};

/// Finds the ranks that hold the others up, update after update.
class Laggards {
 public:
  /// Takes every rank's pace. Gives a warning for each rank that is found, and none for it again.
  std::vector<std::string> add(std::span<const Pace> paces, int64_t stages);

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
class Vigil {
 public:
  using ReadCard = std::function<doctor::Card()>;
  /// Empty unless NVML knows the device.
  static ReadCard reader_for(at::Device device);

  /// The card is read at most once in `period` seconds.
  Vigil(const comm::Mesh& mesh, objectives::Notify notify, ReadCard read_card, double period = 10);

  /// Every rank must call it. Gives the figures for the log, which are means over the ranks.
  objectives::Metrics after_update(double seconds, const comm::Waits& waits,
                                   const ops::PhaseTimes& phases);

 private:
  /// The warning, if one is due now.
  std::string look_at_card(double seconds);

  const comm::Mesh& mesh_;
  objectives::Notify notify_;
  ReadCard read_card_;
  double period_;
  double since_look_ = 0;
  int slowed_looks_ = 0;  // in a row
  std::array<bool, ops::kPhaseNames.size()> seen_{};
  Laggards laggards_;
};

}  // namespace burnish::train
