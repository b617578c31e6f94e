#include "burnish/train/monitor/step_monitor.h"

#include <unistd.h>

#include <algorithm>

#include "burnish/core/error.h"
#include "burnish/doctor/findings.h"

namespace burnish::train {
namespace {

constexpr double kLag = 1.25;
constexpr int64_t kLaggingUpdates = 10;
constexpr double kLeastLostSeconds = 1;

std::string host_name() {
  std::array<char, 256> name{};
  return gethostname(name.data(), name.size() - 1) == 0 ? name.data() : "this machine";
}

/// The lower median, so that of two ranks the quicker sets the pace.
double usual(std::span<const RankTiming> paces, double (*figure)(const RankTiming&)) {
  std::vector<double> all;
  std::ranges::transform(paces, std::back_inserter(all), figure);
  const auto middle = all.begin() + (std::ssize(all) - 1) / 2;
  std::ranges::nth_element(all, middle);
  return *middle;
}

double busy_of(const RankTiming& pace) { return pace.busy(); }
double slowness_of(const RankTiming& pace) { return pace.busy() / std::max(pace.work, 1.0); }

}  // namespace

std::vector<std::string> StragglerDetector::add(std::span<const RankTiming> paces, int64_t stages) {
  records_.resize(paces.size());
  std::vector<std::string> warnings;
  // Only the ranks of one stage do the same work.
  const size_t peers = paces.size() / stages;
  for (size_t first = 0; first < paces.size(); first += peers) {
    const double busy = usual(paces.subspan(first, peers), busy_of);
    const double slowness = usual(paces.subspan(first, peers), slowness_of);
    for (size_t rank = first; rank < first + peers; ++rank) {
      const RankTiming& own = paces[rank];
      Record& record = records_[rank];
      if (record.is_told) continue;
      // One that was dealt more work is not slow.
      if (own.busy() <= kLag * busy || slowness_of(own) <= kLag * slowness) {
        record = {};
        continue;
      }
      record = {record.updates + 1, record.lost + own.busy() - busy, record.seconds + own.seconds};
      record.is_told = record.updates >= kLaggingUpdates && record.lost >= kLeastLostSeconds;
      if (!record.is_told) continue;
      warnings.push_back(formatted(
          "Rank {} has lagged for {} updates, and the others have spent {:.0f}% of that time "
          "waiting for it. Run `burnish doctor` on its machine, and see what else runs there.",
          rank, record.updates, 100 * record.lost / record.seconds));
    }
  }
  return warnings;
}

StepMonitor::ReadGpuInfo StepMonitor::reader_for(at::Device device) {
  if (!device.is_cuda()) return {};
  const doctor::Nvml cards;
  const std::optional<int> index = cards.index_of(device);
  if (!index) return {};
  return [cards, card = cards.info(*index)]() mutable {
    card.sample = cards.sample(card.index);
    return card;
  };
}

StepMonitor::StepMonitor(const comm::Mesh& mesh, objectives::Notify notify, ReadGpuInfo read_card,
                         double period)
    : mesh_(mesh),
      notify_(std::move(notify)),
      read_gpu_info_(std::move(read_card)),
      period_(period) {}

std::string StepMonitor::check_throttling(double seconds) {
  seconds_since_check_ += seconds;
  if (!read_gpu_info_ || seconds_since_check_ < period_) return "";
  seconds_since_check_ = 0;
  const std::optional<doctor::Finding> slowdown = doctor::throttling_of(read_gpu_info_());
  throttled_checks_ = slowdown ? throttled_checks_ + 1 : 0;
  // A change of its power state can slow a card for a moment.
  if (!slowdown || throttled_checks_ < 2) return "";
  read_gpu_info_ = nullptr;
  return formatted("Rank {} has {} of {}, and {}. {} {}", mesh_.world.rank(), slowdown->subject,
                   host_name(), slowdown->what, slowdown->cost, slowdown->fix);
}

objectives::Metrics StepMonitor::after_step(double seconds, const comm::WaitTimes& waits,
                                            const ops::PhaseTimes& phases) {
  const std::string warning = check_throttling(seconds);
  RankTiming own{seconds,
                 waits.seconds(comm::WaitCause::kCommunication),
                 waits.seconds(comm::WaitCause::kPipeline),
                 phases.forward_macs,
                 {},
                 !warning.empty()};
  std::ranges::transform(phases.durations, own.phases.begin(), &ops::Durations::seconds);
  std::vector<RankTiming> all;
  for (const auto& theirs : mesh_.world.all_gather_object("timing an update", std::vector{own}))
    all.push_back(theirs.at(0));
  if (std::ranges::any_of(all, &RankTiming::is_throttled)) {
    for (const std::string& theirs : mesh_.world.all_gather_object("warning of a card", warning)) {
      if (!theirs.empty()) notify_(theirs);
    }
  }
  std::ranges::for_each(stragglers_.add(all, mesh_.dims.pp), notify_);

  const auto mean = [&](const auto& figure) {
    double sum = 0;
    for (const RankTiming& pace : all) sum += std::invoke(figure, pace);
    return sum / static_cast<double>(all.size());
  };
  objectives::Metrics figures{{"step_seconds", mean(&RankTiming::seconds)}};
  for (size_t phase = 0; phase < own.phases.size(); ++phase) {
    const double spent = mean([&](const RankTiming& pace) { return pace.phases.at(phase); });
    seen_.at(phase) = seen_.at(phase) || spent > 0;
    if (seen_.at(phase))
      figures.emplace_back(formatted("{}_seconds", ops::kPhaseNames.at(phase)), spent);
  }
  if (!mesh_.is_single_process())
    figures.emplace_back("communication_wait_seconds", mean(&RankTiming::communication));
  if (!mesh_.pipeline.is_single_rank())
    figures.emplace_back("pipeline_idle_share",
                         mean(&RankTiming::pipeline) / mean(&RankTiming::seconds));
  return figures;
}

}  // namespace burnish::train
